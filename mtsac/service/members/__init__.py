"""The workers of a run: who is there, and what starts and replaces them."""
