# Added for off-policy algorithms under `train.total_steps: 0`, when the run learns from its demonstrations alone.
train:
  offline_updates: 20_000
