# Three unlike bodies in one policy, in half an hour on two CPU cores, on the general recipe.
# The ranges only weigh the tasks in the choice of the best version. Their tops are published SAC's returns at 1M steps.
tasks:
  - {gym: HalfCheetah-v4, return_range: [0, 11321]}
  - {gym: Hopper-v4, return_range: [0, 2787]}
  - {gym: Walker2d-v4, return_range: [0, 4536]}
train:
  max_minutes: 29
