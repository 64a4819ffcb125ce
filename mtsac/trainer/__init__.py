"""The trainer process: who does what, when, and what gets saved."""
