# Added after demonstrations.yaml when every task has a goal interface that hindsight can use.
sac:
  imitation: 10
  target_entropy: -0.5
