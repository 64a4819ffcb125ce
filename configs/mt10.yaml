# MT10 until it is solved, which takes minutes on two CPU cores. The fast recipe is the default for Meta-World tasks.
tasks: MT10
train:
  max_minutes: 14
  stop_at: 0.99
  episode_steps: 120  # enough for these ten tasks; others may need the default, 160
sac:
  discount: 0.9  # dense rewards lead the way through these short episodes; the default is 0.96
eval:
  every_steps: 250_000  # an earlier score would be mostly failures, which cost the most
  step_share: 0.1
  averaged_updates: 200
