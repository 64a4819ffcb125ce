# Soft Modularization (Yang et al., 2020), deep, with 50 goals for each task.
# These are the published settings: the policy acts at every step, on raw observations. The full budget needs a GPU.
tasks: MT50
policy:
  action_repeat: 1
  features: raw
  normalize: false
network:
  family: soft_modules
  hidden: [400, 400]
  critic_hidden: [400, 400]
  kwargs:
    module_layers: 4
    modules: 4
    module_width: 128
    router_hidden: [256, 256]
  layer_norm: false
train:
  total_steps: 100_000_000
  warmup_steps: 200_000
  updates_per_step: 0.02  # one update for every 50 steps, as in the authors' config
  episode_steps: 200
  balance: even
  guided_share: 0.0
  pushed_share: 0.0
  final_learning_rate: 1.0
  max_debt: 1000
sac:
  batch_size: 6400
  replay_size: 100_000
  discount: 0.99
  n_step: 1
  actor_learning_rate: 3e-4
  critic_learning_rate: 3e-4
  temperature_learning_rate: 3e-4
  initial_temperature: 1.0
  target_entropy: -1.0  # for each of the four action dimensions
  entropy_decline: 0.0
  tau: 0.005
  actor_every: 1
  twin_value: min
  critic_loss: mse
  max_grad_norm: 1.0
  normalize_rewards: false
  success_weight: 1
  temperature_weights: true
