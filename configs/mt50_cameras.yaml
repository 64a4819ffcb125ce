# MT50 from cameras and the hand alone, in two hours on two CPU cores, taught by a run of mt50.yaml.
tasks: MT50
metaworld: {cameras: [front, side, gripperPOV]}
train:
  teacher: runs/mt50
  max_minutes: 115
eval:
  every_steps: 750_000
