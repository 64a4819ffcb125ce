"""Batched simulators, which step many sub-environments in one call."""
