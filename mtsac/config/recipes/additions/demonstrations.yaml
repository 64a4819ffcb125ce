# Added for off-policy algorithms when the run has demonstrations.
train:
  warmup_steps: 0  # the demonstrations fill replay
  offline_updates: 1000
sac:
  success_weight: 1000  # so that a few successes stay a large share of each batch
  imitation: 1
