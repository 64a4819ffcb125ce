# gym-hil's pick from its two cameras, with no word of where the cube is: python examples/robot.py RUN_DIR --cameras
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
algorithm: imitation  # of the demonstrations and corrections
train:
  total_steps: 7500
