# Added after `large_tasks`, if the run trains only one task.
# When several tasks share a policy, weight decay slows the learning of some of those tasks.
sac:
  weight_decay: 0.1  # behind a LayerNorm, growing weights would make each step count for less
