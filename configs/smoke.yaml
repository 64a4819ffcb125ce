# Checks an installation: a whole run on two Meta-World tasks, in under a minute. It is too short to learn much.
tasks: [reach-v3, drawer-close-v3]
train:
  total_steps: 12_000
  warmup_steps: 2_000
workers:
  collectors: 1
eval:
  every_steps: 4_000
  episodes: 3
  final_scores: false
