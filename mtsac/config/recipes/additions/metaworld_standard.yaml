# Added to the recipe `metaworld` when `metaworld.protocol` is `standard`.
policy:
  action_repeat: 1
  features: raw
train:
  noise_hold: 4  # held noise and longer n-step returns make up for the missing action repeat
sac:
  discount: 0.99
  n_step: 8
  replay_size: 200_000
workers:
  chunk_episodes: 10
