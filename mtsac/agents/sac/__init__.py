"""Soft actor-critic, with its objective and gradient rule as parts."""
