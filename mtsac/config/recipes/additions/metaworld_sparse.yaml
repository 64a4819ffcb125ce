# Added to the recipe `metaworld` under `metaworld.reward_version: sparse`.
sac:
  initial_temperature: 0.03  # or entropy would pay more than a far success
