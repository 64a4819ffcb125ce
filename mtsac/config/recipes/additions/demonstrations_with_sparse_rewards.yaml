# Added after demonstrations.yaml when the reward of every task stays the same while nothing happens.
# Such a reward tells the critics little, so the actor stays near the demonstrations, and explores with little noise.
# Meta-World, tasks with goals, external tasks and offline runs have defaults of their own.
sac:
  imitation: 30
  n_step: 5
  twin_value: mean
  target_entropy: -1.5
  entropy_decline: 0
