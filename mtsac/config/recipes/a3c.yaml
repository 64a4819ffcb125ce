# For A3C on any tasks.
policy:
  normalize: false
network:
  hidden: [64, 64]
train:
  total_steps: 1_000_000
  warmup_steps: 0  # there is no replay to fill
  updates_per_step: 0  # each gradient that arrives is an update
  publish_every: 1  # gradients of old weights are worth little
workers:
  chunk_episodes: 1
eval:
  every_steps: 20_000
