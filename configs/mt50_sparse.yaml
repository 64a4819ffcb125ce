# MT50 from the success flag alone and five scripted demonstrations a task, in a quarter of an hour on two CPU cores.
tasks: MT50
metaworld: {reward_version: sparse}
demonstrations: [{scripted: 5}]
network:
  hidden: [256, 256]
train:
  max_minutes: 15
  stop_at: 0.99
  updates_per_step: 0.04
workers:
  chunk_episodes: 10
eval:
  every_steps: 750_000
