"""Describes a task's observations and actions, and converts them to and from a network's numbers."""
