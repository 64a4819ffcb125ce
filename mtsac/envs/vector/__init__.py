"""Simulators that come only as batches."""
