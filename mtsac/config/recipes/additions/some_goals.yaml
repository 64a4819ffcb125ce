# Added for off-policy algorithms when a task has a goal interface that hindsight can use.
sac:
  hindsight: 4  # relabelled goals for each real goal
