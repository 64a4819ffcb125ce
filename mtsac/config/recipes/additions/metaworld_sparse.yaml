# Added to the recipe `metaworld` when `metaworld.reward_version` is `sparse`.
sac:
  initial_temperature: 0.03  # with a higher value, the entropy bonus would be worth more than a distant success
