# Added for off-policy algorithms when the run has a teacher and no demonstrations.
train:
  warmup_steps: 0
sac:
  imitation: 1
  success_weight: 1  # the teacher labels failures too
