# Three Fetch tasks with sparse rewards in one policy, in half an hour on two CPU cores. Needs the extra `robotics`.
tasks:
  - {name: reach, gym: "gymnasium_robotics:FetchReach-v4", success_at: last}
  - {name: push, gym: "gymnasium_robotics:FetchPush-v4", success_at: last}
  - {name: pick-and-place, gym: "gymnasium_robotics:FetchPickAndPlace-v4", success_at: last}
train:
  max_minutes: 29
  balance: success
sac:
  replay_size: 1_000_000
eval:
  episodes: 50
