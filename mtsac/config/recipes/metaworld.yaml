# For off-policy algorithms on Meta-World. The budget is 300,000 steps a task.
policy:
  action_repeat: 4  # matters most: noise moves the arm further, and rewards are fewer decisions away
  features: motion  # gives relative positions
  normalize: false  # standardised features learn these tasks more slowly
train:
  updates_per_step: 0.0625
  balance: success  # steps go to the tasks that still fail
  guided_share: 0.3  # those tasks borrow the skills of solved ones
  pushed_share: 0.35  # gets a stuck task out of a local optimum
  final_learning_rate: 0.1
sac:
  batch_size: 320
  replay_size: 100_000
  discount: 0.96  # for each decision, which is 0.99 for each simulator step
  n_step: 2
  actor_learning_rate: 1.5e-3
  critic_learning_rate: 1.5e-3
  temperature_learning_rate: 2e-3
  target_entropy: 0.25  # explores more than the usual -1 at first
  entropy_decline: 0.85  # and then lets precise tasks finish
  tau: 0.02
  twin_value: mean  # the minimum is too pessimistic with so few updates
  critic_loss: huber  # rare jumps in value do not swamp the rest
  normalize_rewards: true  # tasks with small rewards do not drown
  success_weight: 20
  rescale_extremes: false  # the units are known
workers:
  chunk_episodes: 5
  turn_steps: null
