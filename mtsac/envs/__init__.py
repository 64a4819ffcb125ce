"""Makes tasks' environments, checks them, and gives all of them one interface."""
