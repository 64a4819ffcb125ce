# MT10 until it is solved, which takes minutes on two CPU cores. Other settings come from the recipe `metaworld`.
tasks: MT10
train:
  max_minutes: 14
  stop_at: 0.99
  episode_steps: 120  # enough for these ten tasks. Other tasks may need the default, 160.
sac:
  discount: 0.9  # a short horizon is enough with dense rewards and short episodes. The default is 0.96.
eval:
  every_steps: 250_000  # earlier episodes would mostly fail, and a failure takes the longest to score
  step_share: 0.1  # an evaluation of N steps is followed by 10 N training steps
  averaged_updates: 200  # score a running mean of the weights, which is less noisy
