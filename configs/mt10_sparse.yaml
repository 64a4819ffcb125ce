# MT10 from the success flag alone and five scripted demonstrations a task, in minutes on two CPU cores.
tasks: MT10
metaworld: {reward_version: sparse}
demonstrations: [{scripted: 5}]
train:
  max_minutes: 4
  stop_at: 0.99
