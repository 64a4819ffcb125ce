"""Starts a run's worker processes, and watches them. The code that the workers run is in the `collectors` package."""
