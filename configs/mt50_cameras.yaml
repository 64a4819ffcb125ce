# MT50 from camera images and the hand's own state, in under an hour on a CPU.
# The policy imitates a teacher that sees the full state. Train it first, with mt50.yaml or mt50_sparse.yaml in runs/mt50.
tasks: MT50
metaworld: {cameras: [front, side, gripperPOV]}
train:
  teacher: runs/mt50
  total_steps: 600_000
eval:
  every_steps: 300_000
