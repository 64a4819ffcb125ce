tasks:
- name: reach
  suite: gymnasium
  gym: gymnasium_robotics:FetchReach-v4
  dmc: null
  kwargs: {}
  wrappers: []
  return_range: null
  success_at: any
seed: 0
algorithm: sac
metaworld:
  reward_version: v2
  goals: varied
  protocol: fast
  lean: true
policy:
  action_repeat: 1
  features: raw
  normalize: true
network:
  family: multihead
  hidden:
  - 8
  critic_hidden: null
  layer_norm: true
  module_layers: 2
  modules: 2
  module_width: 256
  router_hidden:
  - 256
  - 256
  kwargs: {}
  critic_family: null
  critic_kwargs: null
train:
  total_steps: 200
  max_minutes: null
  stop_at: null
  warmup_steps: 100
  updates_per_step: 0.1
  spare_updates_per_step: 0.0
  episode_steps: 2000
  balance: even
  guided_share: 0.0
  pushed_share: 0.35
  noise_hold: 2.0
  final_learning_rate: 0.1
  device: auto
  compile: auto
  precision: auto
  threads: 1
  deterministic: true
  publish_every: 20
  max_debt: 200
  save_every_seconds: 120.0
  init_from: null
  init_critics: false
  init_tasks: {}
  actor_freeze_updates: null
sac:
  batch_size: 16
  replay_size: 600
  discount: 0.95
  n_step: 1
  actor_learning_rate: 0.001
  critic_learning_rate: 0.001
  temperature_learning_rate: 0.002
  initial_temperature: 0.01
  target_entropy: 0.3
  entropy_decline: 1.2
  tau: 0.02
  actor_every: 2
  twin_value: mean
  critic_loss: mse
  max_grad_norm: null
  reward_scale: 1.0
  normalize_rewards: false
  normalize_returns: true
  success_weight: 20.0
  temperature_weights: false
  rescale_extremes: true
  hindsight: 4
  critics: 2
  objective: sac
  objective_kwargs: {}
  gradient_rule: mean
  gradient_rule_kwargs: {}
  gradient_rule_for: both
a3c:
  rollout_steps: 32
  discount: 0.99
  gae_lambda: 0.95
  entropy_weight: 0.01
  value_weight: 0.5
  reward_scale: 1.0
  max_grad_norm: 1.0
  optimizer: adam
  learning_rate: 0.0007
  max_staleness: 32
  pushes_per_step: 1
  combine: mean
workers:
  collectors: 1
  evaluators: 1
  chunk_episodes: 2
  turn_steps: 250
  timeout_seconds: 30.0
  launcher: local
  ray_address: null
  bind: 127.0.0.1
  port: 0
  advertise: null
eval:
  every_steps: 250
  episodes: 2
  max_steps: 10000
  stop_at_success: false
  final_scores: false
  score_all: false
  keep_top: 0
log:
  every_seconds: 10.0
  tensorboard: false
  label: null
  sinks: {}
  info: []
