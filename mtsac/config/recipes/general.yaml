# For off-policy algorithms on any tasks. Chosen by short runs on MuJoCo bodies, Fetch and DeepMind Control.
# The discount follows the tasks' time limits. Updates a step, the warm-up and scoring follow the budget.
network:
  critic_hidden: [256, 256]  # wider critics gain much, and a wider actor nothing
train:
  final_learning_rate: 0.1
  pushed_share: 0.35  # gets a stuck task out of a local optimum
sac:
  normalize_returns: true  # learning does not depend on the rewards' scale
  initial_temperature: 0.01  # suits returns of about 10
  temperature_learning_rate: 2e-3
  target_entropy: 0.0  # a policy that narrows early keeps its first gait
  entropy_decline: 1.2
  n_step: 2  # fast runners do best with 1, and other tasks start sooner with 3
  tau: 0.02
  success_weight: 20
