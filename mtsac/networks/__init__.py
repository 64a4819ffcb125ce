"""The built-in network families, and the building of any."""
