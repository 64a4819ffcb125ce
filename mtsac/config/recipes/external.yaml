# For robots and users' own loops, where steps are few and there is time between them. The budget is 20,000 steps a task.
recipe: general
network:
  critic_hidden: [128, 128]
train:
  warmup_steps: 0  # so that a robot never flails at random
  updates_per_step: 2
  spare_updates_per_step: 30  # as far as the time between steps allows
  save_every_seconds: 15
sac:
  batch_size: 128
  n_step: 3
  twin_value: mean
  success_weight: 1000
