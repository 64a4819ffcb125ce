# The defaults of `algorithm: imitation`, which trains only the actor, by behaviour cloning.
train:
  guided_share: 0
  pushed_share: 0
  final_learning_rate: 0.02
sac:
  batch_size: 64
  actor_every: 1
  actor_learning_rate: 1e-3
