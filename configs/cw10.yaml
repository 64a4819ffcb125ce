# Continual World's ten tasks in its order, as their v3 versions, on two CPU cores. Replay keeps earlier tasks' rows.
tasks:
  - {name: hammer-v3, collect: [0, 200_000]}
  - {name: push-wall-v3, collect: [200_000, 400_000]}
  - {name: faucet-close-v3, collect: [400_000, 600_000]}
  - {name: push-back-v3, collect: [600_000, 800_000]}
  - {name: stick-pull-v3, collect: [800_000, 1_000_000]}
  - {name: handle-press-side-v3, collect: [1_000_000, 1_200_000]}
  - {name: push-v3, collect: [1_200_000, 1_400_000]}
  - {name: shelf-place-v3, collect: [1_400_000, 1_600_000]}
  - {name: window-close-v3, collect: [1_600_000, 1_800_000]}
  - {name: peg-unplug-side-v3, collect: [1_800_000, 2_000_000]}
