"""Meta-World: its tasks, goals and features."""
