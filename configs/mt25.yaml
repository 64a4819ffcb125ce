# MT25 in half an hour on two CPU cores, with the settings of mt50.yaml.
tasks: MT25
network:
  hidden: [256, 256]
  critic_hidden: [256, 256]
train:
  total_steps: 50_000_000
  max_minutes: 28
  updates_per_step: 0.04
workers:
  chunk_episodes: 10
eval:
  every_steps: 500_000
