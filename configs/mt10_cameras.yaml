# MT10 from cameras and the hand alone, in ten minutes on two CPU cores, taught by a run of mt10.yaml.
tasks: MT10
metaworld: {cameras: [front, side, gripperPOV]}
train:
  teacher: runs/mt10
  max_minutes: 10
eval:
  every_steps: 60_000
