"""From episodes to stored rows, and from those to batches."""
