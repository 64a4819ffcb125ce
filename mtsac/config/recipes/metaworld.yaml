# The recipe for off-policy algorithms on Meta-World. The default budget is 300,000 steps for each task.
policy:
  action_repeat: 4  # this matters most: noise moves the arm further, and rewards are fewer decisions away
  features: motion  # adds relative positions and the change since the previous step
  normalize: false  # these tasks are learned more slowly from standardised features
network:
  hidden: [128, 128]
  critic_hidden: [128, 128]
train:
  updates_per_step: 0.0625  # one update for every four decisions
  balance: success  # the tasks that still fail get more steps
  guided_share: 0.3  # a failing task explores with the skills of solved tasks
  pushed_share: 0.35  # random offsets on the actions get a stuck task out of a local optimum
  final_learning_rate: 0.1
sac:
  batch_size: 320
  replay_size: 100_000
  discount: 0.96  # applies once a decision, so it equals 0.99 for each simulator step
  n_step: 2
  actor_learning_rate: 1.5e-3
  critic_learning_rate: 1.5e-3
  temperature_learning_rate: 2e-3
  target_entropy: 0.25  # above the usual -1, so the policy explores more at first
  entropy_decline: 0.85  # the target ends at -0.6, so that tasks that need precision can succeed
  tau: 0.02
  twin_value: mean  # the minimum of the critics is too pessimistic with so few updates
  critic_loss: huber  # a few large TD errors do not dominate the gradient
  normalize_rewards: true  # tasks with large rewards do not dominate those with small rewards
  success_weight: 20  # rare successful episodes are replayed more often
workers:
  chunk_episodes: 5
