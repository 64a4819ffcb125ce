"""Measurements, each run from the checkout as `python -m benchmarks.NAME [--json]`. They need Linux."""

from mtsac.cli import common

common.use_one_thread()  # before any of them loads numpy or torch
