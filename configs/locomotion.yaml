# Three different bodies in one policy, in half an hour on two CPU cores, with the general recipe.
# The return ranges only weigh the tasks when the best version is chosen.
# The top of each range is SAC's published return after a million steps.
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
  batch_size: 768  # each task gets the batch size and the updates that it would get alone
  temperature_weights: true
