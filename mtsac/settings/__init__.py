"""Every setting's type, range and meaning, and access to settings by dotted key."""
