# MT10 until it is solved, which takes minutes on two CPU cores. The fast recipe is the default for Meta-World tasks.
tasks: MT10
train:
  max_minutes: 14
  stop_at: 0.99
eval:
  step_share: 0.125
