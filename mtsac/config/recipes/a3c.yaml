# The recipe for A3C, on any tasks.
policy:
  normalize: false
network:
  hidden: [64, 64]
  critic_hidden: [64, 64]
train:
  total_steps: 1_000_000
  warmup_steps: 0  # A3C has no replay buffer to fill
  updates_per_step: 0  # unused: the trainer updates when a worker's gradient arrives
workers:
  chunk_episodes: 1  # an A3C worker steps one episode at a time
eval:
  every_steps: 20_000
