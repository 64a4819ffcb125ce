"""Curves, tables and statistics over run folders."""
