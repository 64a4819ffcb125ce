"""The side of a run that a user's own loop is on. With the default networks, none of it imports torch."""
