# MT50 in two hours on two CPU cores: the default recipe, with wider critics and longer episodes.
tasks: MT50
network:
  critic_hidden: [256, 256]
train:
  total_steps: 100_000_000
  max_minutes: 115
  episode_steps: 200
  updates_per_step: 0.04
sac:
  batch_size: 400
  actor_learning_rate: 1e-3
  critic_learning_rate: 1e-3
workers:
  chunk_episodes: 10
eval:
  every_steps: 1_000_000
