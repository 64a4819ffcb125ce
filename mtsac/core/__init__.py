"""What every other package speaks in: settings, parts, snapshots, experience and scores."""
