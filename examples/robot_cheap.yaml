# The task of robot.yaml on a cheap arm: late actions, noisy positions, and a gripper that is open or closed.
# Start its loop with: python examples/robot.py RUN_DIR --cheap
tasks:
  - name: pick
    external:
      observation: {hand: {shape: [3]}, gripper: {shape: []}, to_cube: {shape: [3]}}
      action: {move: {shape: [3], low: -1, high: 1}, grip: {choices: 2}}
      max_steps: 100
train:
  total_steps: 5000
