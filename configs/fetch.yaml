# Three Fetch tasks with sparse rewards in one policy, in half an hour on two CPU cores. Needs the extra `robotics`.
tasks:
  - {name: reach, gym: "gymnasium_robotics:FetchReach-v4"}
  - {name: push, gym: "gymnasium_robotics:FetchPush-v4"}
  - {name: pick-and-place, gym: "gymnasium_robotics:FetchPickAndPlace-v4"}
train:
  max_minutes: 29
  balance: success
sac:
  replay_size: 1_000_000
eval:
  episodes: 50
