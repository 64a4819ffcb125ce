# Added after `large_tasks`, if the run trains only one task. In a policy for several tasks, weight decay holds some back.
sac:
  weight_decay: 0.1  # behind a LayerNorm, growing weights would make each step count for less
