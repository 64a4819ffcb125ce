# MT50 from cameras and the hand alone, in 25 minutes on two CPU cores, taught by a run of mt50.yaml.
tasks: MT50
metaworld: {cameras: [front, side, gripperPOV]}
train:
  teacher: runs/mt50
  max_minutes: 25
eval:
  every_steps: 250_000
