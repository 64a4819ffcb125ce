# gym-hil's pick, as a task that lives in examples/robot.py.
tasks:
  - name: pick
    external:
      observation: {hand: {shape: [3]}, gripper: {shape: []}, to_cube: {shape: [3]}}
      action: {shape: [4], low: -1, high: 1}
      max_steps: 100
train:
  total_steps: 2700
