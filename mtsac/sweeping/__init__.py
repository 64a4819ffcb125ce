"""A sweep is many runs from one command. This package plans them, freezes their settings, launches and watches them."""
