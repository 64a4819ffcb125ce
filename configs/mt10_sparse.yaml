# MT10 with only the success flag as its reward, in minutes on two CPU cores.
# Each task has five demonstrations from Meta-World's scripted expert.
tasks: MT10
metaworld: {reward_version: sparse}
demonstrations: [{scripted: 5}]
train:
  max_minutes: 4
  stop_at: 0.99
