# Added for off-policy algorithms when the run has a teacher and no demonstrations.
train:
  warmup_steps: 0
sac:
  imitation: 1  # the weight of behaviour cloning on the teacher's actions
  success_weight: 1  # failed episodes are as useful, because the teacher labels them too
