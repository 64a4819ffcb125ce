# MT10 under the standard protocol: an action at every step, from the raw observation and the task's index.
tasks: MT10
metaworld:
  protocol: standard
train:
  total_steps: 1_990_000
eval:
  every_steps: 250_000
