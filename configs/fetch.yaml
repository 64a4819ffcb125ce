# Three Fetch tasks with sparse rewards in one policy, in half an hour on two CPU cores. Needs the extra `robotics`.
tasks:
  - {name: reach, gym: "gymnasium_robotics:FetchReach-v4", success_at: last}
  - {name: push, gym: "gymnasium_robotics:FetchPush-v4", success_at: last}
  - {name: pick-and-place, gym: "gymnasium_robotics:FetchPickAndPlace-v4", success_at: last}
train:
  max_minutes: 29
  balance: success
sac:
  hindsight: 4
  discount: 0.95
  n_step: 1
  twin_value: mean
  target_entropy: 0.3
  replay_size: 1_000_000
eval:
  episodes: 50
