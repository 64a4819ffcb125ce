"""Starts a run's worker processes, and watches them. Their own code is in the `collectors` package."""
