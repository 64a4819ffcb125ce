# MT50 with only the success flag as its reward, in a quarter of an hour on two CPU cores.
# Each task has five demonstrations from Meta-World's scripted expert.
tasks: MT50
metaworld: {reward_version: sparse}
demonstrations: [{scripted: 5}]
network:
  hidden: [256, 256]
  critic_hidden: [256, 256]
train:
  max_minutes: 15
  stop_at: 0.99
  updates_per_step: 0.04
workers:
  chunk_episodes: 10
eval:
  every_steps: 750_000
