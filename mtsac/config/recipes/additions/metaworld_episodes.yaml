# Added to any recipe when all tasks are from Meta-World.
train:
  episode_steps: 160  # most successes come sooner, and the steps after a success teach little
eval:
  max_steps: 500  # the benchmark's episode length
  stop_at_success: true
