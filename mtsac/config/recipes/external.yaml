# The recipe for robots and for users' own loops. Steps are scarce, and the learner has time between them.
# The default budget is 20,000 steps for each task.
recipe: general
network:
  critic_hidden: [128, 128]
train:
  warmup_steps: 0  # a robot must never get uniformly random actions
  updates_per_step: 2
  spare_updates_per_step: 30  # made only if there is time between the steps
  save_every_seconds: 15
sac:
  batch_size: 128
  n_step: 3
  twin_value: mean
  success_weight: 1000  # keeps a few successful episodes a large share of each batch
