"""Runs a policy: from an observation to an action, and from environments to their steps."""
