"""Meta-World: its tasks, goals, features and recipe."""
