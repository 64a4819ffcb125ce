tasks:
- name: reach-v3
  gym: null
  kwargs: {}
- name: drawer-close-v3
  gym: null
  kwargs: {}
seed: 3
algorithm: sac
metaworld:
  reward_version: v2
  goals: varied
  goal_seed: 3
  lean: true
policy:
  action_repeat: 4
  features: motion
  normalize: false
network:
  family: multihead
  hidden:
  - 16
  critic_hidden: null
  layer_norm: true
  module_layers: 2
  modules: 2
  module_width: 256
  router_hidden:
  - 256
  - 256
  kwargs: {}
train:
  total_steps: 4000
  max_minutes: null
  warmup_steps: 1600
  updates_per_step: 0.0625
  episode_steps: 160
  balance: success
  guided_share: 0.3
  final_learning_rate: 0.1
  device: auto
  compile: false
  precision: auto
  threads: 1
  deterministic: false
  publish_every: 20
  max_debt: 200
  save_every_seconds: 120.0
  init_from: null
sac:
  batch_size: 32
  replay_size: 60
  discount: 0.96
  n_step: 2
  actor_learning_rate: 0.0015
  critic_learning_rate: 0.0015
  temperature_learning_rate: 0.002
  initial_temperature: 0.1
  target_entropy: 0.25
  entropy_decline: 0.85
  tau: 0.02
  actor_every: 2
  twin_value: mean
  critic_loss: huber
  max_grad_norm: null
  reward_scale: 1.0
  normalize_rewards: true
  temperature_weights: false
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
  chunk_episodes: 5
  timeout_seconds: 30.0
  launcher: local
  ray_address: null
  bind: 127.0.0.1
  port: 0
  advertise: null
eval:
  every_steps: 2000
  episodes: 2
  max_steps: 500
  stop_at_success: true
  final_scores: true
  keep_top: 0
log:
  every_seconds: 10.0
  tensorboard: false
