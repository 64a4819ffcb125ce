"""Measurements, each run from the checkout as `python -m benchmarks.NAME [--json]`."""
