# Added under any recipe when all tasks are from Meta-World.
train:
  episode_steps: 160  # most successes come sooner, and what follows them teaches little
eval:
  max_steps: 500  # the benchmark's horizon
  stop_at_success: true
