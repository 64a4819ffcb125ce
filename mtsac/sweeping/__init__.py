"""Many runs from one command: which they are, where they run, and how far they are."""
