# Added for off-policy algorithms when the run has a base policy.
train:
  warmup_steps: 0  # the base explores far better than random actions do
sac:
  residual_penalty: 0.1
