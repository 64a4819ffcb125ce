# Added to the recipe `metaworld` under `metaworld.protocol: standard`.
policy:
  action_repeat: 1
  features: raw
train:
  noise_hold: 4  # held noise and longer returns make up for the held action
sac:
  discount: 0.99
  n_step: 8
  replay_size: 200_000
workers:
  chunk_episodes: 10
