# MT10 in about a quarter of an hour on two CPU cores. The fast recipe is the default for Meta-World tasks.
tasks: MT10
train:
  total_steps: 20_000_000
  max_minutes: 14
