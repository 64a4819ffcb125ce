# The ten tasks of Continual World, one after another, on two CPU cores. These are the tasks' v3 versions.
# The replay buffer keeps the transitions of the earlier tasks.
tasks:
  - {name: hammer-v3, collect: [0, 300_000]}
  - {name: push-wall-v3, collect: [300_000, 600_000]}
  - {name: faucet-close-v3, collect: [600_000, 900_000]}
  - {name: push-back-v3, collect: [900_000, 1_200_000]}
  - {name: stick-pull-v3, collect: [1_200_000, 1_500_000]}
  - {name: handle-press-side-v3, collect: [1_500_000, 1_800_000]}
  - {name: push-v3, collect: [1_800_000, 2_100_000]}
  - {name: shelf-place-v3, collect: [2_100_000, 2_400_000]}
  - {name: window-close-v3, collect: [2_400_000, 2_700_000]}
  - {name: peg-unplug-side-v3, collect: [2_700_000, 3_000_000]}
train:
  updates_per_step: 0.1
eval:
  every_steps: 150_000
