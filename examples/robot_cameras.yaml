# The task of robot.yaml, with two cameras in place of the cube's position.
# Start its loop with: python examples/robot.py RUN_DIR --cameras
tasks:
  - name: pick
    external:
      observation:
        hand: {shape: [3]}
        gripper: {shape: []}
        front: {shape: [64, 64, 3], dtype: uint8}
        wrist: {shape: [64, 64, 3], dtype: uint8}
      action: {shape: [4], low: -1, high: 1}
      max_steps: 100
algorithm: imitation  # learn from the demonstrations and corrections, and not from rewards
train:
  total_steps: 7500
