"""Finds out what a goal-conditioned task would have given for another goal, which hindsight needs."""
