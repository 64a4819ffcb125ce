# The recipe for off-policy algorithms, on any tasks. docs/reference/configuration.md says how it was tuned.
# Some defaults are computed, and so are not listed here. The discount follows the tasks' time limits. The rate of
# updates, the warm-up and the interval between scores follow the budget.
network:
  critic_hidden: [256, 256]  # wider critics help a lot, but a wider actor does not help
train:
  final_learning_rate: 0.1
  varied_warmup: true  # some bodies survive only small actions, and a car must accelerate one way for a long time
  pushed_share: 0.35  # random offsets on the actions get a task that is stuck, or on a plateau, out of a local optimum
sac:
  normalize_returns: true  # makes learning independent of the scale of the rewards
  initial_temperature: 0.01  # suits the normalised returns, which are about 10
  temperature_learning_rate: 2e-3
  target_entropy: 0.0  # above the usual -1, since a policy that loses its entropy early keeps its first gait
  entropy_decline: 1.2  # so the target entropy ends at -1.2
  horizon_growth: 5  # a policy that turns out short-sighted then looks an episode ahead, up to 1,000 decisions
  n_step: 2  # a compromise: 1 is the most exact, and with 3 a task starts to learn sooner
  tau: 0.02
  success_weight: 20  # rare successful episodes are replayed more often
