# MT25 in an hour on two CPU cores, with the settings of mt50.yaml.
tasks: MT25
network:
  critic_hidden: [256, 256]
train:
  total_steps: 50_000_000
  max_minutes: 57
  episode_steps: 200
  updates_per_step: 0.04
sac:
  batch_size: 400
  actor_learning_rate: 1e-3
  critic_learning_rate: 1e-3
workers:
  chunk_episodes: 10
eval:
  every_steps: 500_000
