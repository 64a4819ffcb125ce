"""Finds, checks and fingerprints plug-ins: the built-in ones, and users' own code."""
