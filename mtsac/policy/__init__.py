"""The policy that acts on a snapshot."""
