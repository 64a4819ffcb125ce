# The recipe for DeepMind Control. It changes a few values of the general recipe.
recipe: general
policy:
  action_repeat: 2
train:
  noise_hold: 2  # noise that is held for several decisions moves a body further
  longest_noise_hold: 32  # a few long holds double a quadruped's return
sac:
  n_step: 5
  twin_value: mean  # these episodes never end early, and the minimum of the critics slows learning
