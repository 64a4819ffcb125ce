# A simulated arm picks up a cube. The task is external: the loop in examples/robot.py plays its episodes.
tasks:
  - name: pick
    external:
      observation: {hand: {shape: [3]}, gripper: {shape: []}, to_cube: {shape: [3]}}
      action: {shape: [4], low: -1, high: 1}
      max_steps: 100
train:
  total_steps: 2700
