"""Typed settings, and how they are loaded."""
