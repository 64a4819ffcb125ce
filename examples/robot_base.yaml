# The task of robot.yaml, from a script that works half of the time, and with no demonstrations.
# The trainer imports the script too, so give it PYTHONPATH=examples.
# Start its loop with: python examples/robot.py RUN_DIR --demonstrations 0
tasks:
  - name: pick
    external:
      observation: {hand: {shape: [3]}, gripper: {shape: []}, to_cube: {shape: [3]}}
      action: {shape: [4], low: -1, high: 1}
      max_steps: 100
policy:
  base: "scripts:miscalibrated"
train:
  total_steps: 2000
