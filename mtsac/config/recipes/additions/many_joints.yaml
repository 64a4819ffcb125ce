# Added for a body with seven or more actions, where the recipe learns from rewards alone and keeps values near 10.
sac:
  objective: categorical  # such critics learn more from each update, which costs about a third more
