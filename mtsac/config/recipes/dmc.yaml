# For DeepMind Control.
recipe: general
policy:
  action_repeat: 2
train:
  noise_hold: 2  # noise that lasts moves a body further
sac:
  n_step: 3
  twin_value: mean  # episodes never end early, and the minimum slows learning
