"""Makes the environments of a run's tasks, checks them, and gives all of them one interface."""
