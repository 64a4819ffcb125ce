# A3C on Pendulum, a task with continuous actions.
algorithm: a3c
tasks: [{gym: Pendulum-v1}]
train:
  total_steps: 300_000
  max_minutes: 9
  final_learning_rate: 0.0
a3c:
  discount: 0.95
  gae_lambda: 0.9
  reward_scale: 0.05
  entropy_weight: 0.001
  learning_rate: 7e-4
workers:
  collectors: 2
eval:
  episodes: 20
