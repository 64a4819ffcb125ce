# Three unlike bodies in one policy, in half an hour on two CPU cores, on the general recipe.
# The ranges only weigh the tasks in the choice of the best version. Their tops are published SAC's returns at 1M steps.
tasks:
  - {gym: HalfCheetah-v4, return_range: [0, 11321]}
  - {gym: Hopper-v4, return_range: [0, 2787]}
  - {gym: Walker2d-v4, return_range: [0, 4536]}
network:
  critic_family: separate  # with shared critics, HalfCheetah keeps a slow gait
train:
  max_minutes: 29
  updates_per_step: 0.0333
  spare_updates_per_step: 0
sac:
  batch_size: 768  # each task has the rows and the updates that it would have alone
  temperature_weights: true
