# MT50 until it is solved, within two hours on two CPU cores: the default recipe, with wider networks and fewer updates.
tasks: MT50
network:
  hidden: [256, 256]
  critic_hidden: [256, 256]
train:
  total_steps: 100_000_000
  max_minutes: 114
  stop_at: 0.995
  updates_per_step: 0.04
workers:
  chunk_episodes: 10
eval:
  every_steps: 1_000_000
