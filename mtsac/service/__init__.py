"""The trainer process: who does what, when, and what gets saved. It names no benchmark and no loss."""
