# Added for a body with seven or more action dimensions, if the recipe learns from rewards alone and normalises returns.
sac:
  objective: categorical  # distributional critics learn more from each update, and an update costs about a third more
