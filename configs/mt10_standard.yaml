# MT10 under the standard protocol: the policy acts at every step, on the raw observation and the task's index.
tasks: MT10
metaworld:
  protocol: standard
train:
  total_steps: 1_990_000
eval:
  every_steps: 250_000
