# A3C on CartPole, a task with discrete actions.
algorithm: a3c
tasks: [{gym: CartPole-v1}]
train:
  total_steps: 150_000
  max_minutes: 4
  final_learning_rate: 0.0
a3c:
  reward_scale: 0.05
  learning_rate: 1e-3
workers:
  collectors: 2
eval:
  episodes: 20
