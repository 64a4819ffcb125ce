# MT10 from camera images and the hand's own state, in ten minutes on two CPU cores.
# The policy imitates a teacher that sees the full state. Train the teacher first, with mt10.yaml in runs/mt10.
tasks: MT10
metaworld: {cameras: [front, side, gripperPOV]}
train:
  teacher: runs/mt10
  max_minutes: 10
eval:
  every_steps: 60_000
