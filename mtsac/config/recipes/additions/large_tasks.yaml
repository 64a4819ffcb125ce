# Added to the general recipe for a large task: one with continuous actions, and many joints or long episodes.
# The run must learn from rewards alone, and normalise its returns. The recipe `dmc` keeps its own `n_step`.
train:
  final_learning_rate: 0.03
sac:
  objective: categorical  # distributional critics learn more from each update, and an update costs about a third more
  n_step: 3  # over a long horizon, rewards have far to travel
  # The remaining values belong together. They gain nothing under a squared error.
  actor_learning_rate: 2e-3
  critic_learning_rate: 2e-3
  tau: 0.06
