# Added for off-policy algorithms when the run has demonstrations.
train:
  warmup_steps: 0  # the replay buffer starts with the demonstrations, so no random steps are needed
sac:
  success_weight: 1000  # keeps a few successful episodes a large share of each batch
  imitation: 1  # the weight of behaviour cloning on the demonstrations
