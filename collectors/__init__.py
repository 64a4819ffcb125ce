"""The worker processes: `collect`, `evaluate` and `gradients`."""
