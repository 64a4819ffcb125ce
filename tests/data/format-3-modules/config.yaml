tasks:
- name: a
  suite: gymnasium
  gym: Pendulum-v1
  dmc: null
  vector: null
  kwargs:
    max_episode_steps: 20
  wrappers: []
  instances: null
  external: null
  collect: true
  as: null
  return_range: null
  success_at: any
  action_range: null
  unwrap: []
  keeps_state: false
- name: b
  suite: gymnasium
  gym: Pendulum-v1
  dmc: null
  vector: null
  kwargs:
    g: 5
    max_episode_steps: 20
  wrappers: []
  instances: null
  external: null
  collect: true
  as: null
  return_range: null
  success_at: any
  action_range: null
  unwrap: []
  keeps_state: false
demonstrations: []
seed: 0
algorithm: sac
algorithm_kwargs: {}
metaworld:
  reward_version: v2
  goals: varied
  protocol: fast
  lean: true
  cameras: []
  image_size: 64
  look: plain
policy:
  action_repeat: 1
  features: raw
  normalize: true
  sees: null
  image_size: 96
network:
  family: soft_modules
  hidden:
  - 4
  critic_hidden:
  - 4
  layer_norm: true
  module_layers: 3
  modules: 2
  module_width: 4
  router_hidden:
  - 4
  kwargs: {}
  critic_family: null
  critic_kwargs: null
  encoder: conv
  encoder_kwargs: {}
train:
  total_steps: 120
  max_minutes: null
  stop_at: null
  warmup_steps: 40
  offline_updates: 0
  updates_per_step: 0.2
  spare_updates_per_step: 0.0
  episode_steps: 10000
  balance: even
  guided_share: 0.0
  pushed_share: 0.35
  noise_hold: 1.0
  final_learning_rate: 0.1
  device: cpu
  compile: false
  precision: auto
  threads: 1
  deterministic: false
  publish_every: 2
  max_debt: 200
  save_every_seconds: 120.0
  teacher: null
  init_from: null
  init_critics: false
  init_tasks: {}
  actor_freeze_updates: null
sac:
  batch_size: 16
  replay_size: 300
  discount: 0.95
  n_step: 2
  actor_learning_rate: 0.001
  critic_learning_rate: 0.001
  temperature_learning_rate: 0.002
  initial_temperature: 0.01
  target_entropy: 0.0
  entropy_decline: 1.2
  tau: 0.02
  actor_every: 2
  twin_value: min
  critic_loss: mse
  max_grad_norm: null
  reward_scale: 1.0
  normalize_rewards: false
  normalize_returns: true
  success_weight: 20.0
  imitation: 0.0
  temperature_weights: false
  rescale_extremes: false
  hindsight: 0
  critics: 2
  critics_see: null
  objective: sac
  objective_kwargs: {}
  optimizer: adam
  optimizer_kwargs: {}
  sampler: success
  sampler_kwargs: {}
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
  turn_steps: 10
  timeout_seconds: 30.0
  launcher: local
  ray_address: null
  bind: 127.0.0.1
  port: 0
  advertise: null
eval:
  every_steps: 60
  step_share: null
  averaged_updates: 0
  episodes: 2
  max_steps: 10000
  stop_at_success: false
  final_scores: false
  score_all: true
  keep_top: 0
log:
  every_seconds: 10.0
  tensorboard: false
  label: c
  info: []
