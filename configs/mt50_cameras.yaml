# MT50 from cameras and the hand alone, in under an hour on a CPU, taught by a run of mt50.yaml or mt50_sparse.yaml.
tasks: MT50
metaworld: {cameras: [front, side, gripperPOV]}
train:
  teacher: runs/mt50
  total_steps: 600_000
eval:
  every_steps: 300_000
