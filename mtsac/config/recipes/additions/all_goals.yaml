# Added for off-policy algorithms when every task has a goal interface that hindsight can use.
train:
  noise_hold: 2
sac:
  n_step: 1
  twin_value: mean
  target_entropy: 0.3
