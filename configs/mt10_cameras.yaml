# MT10 from cameras and the hand alone, in a quarter of an hour on two CPU cores, taught by a run of mt10.yaml.
tasks: MT10
metaworld: {cameras: [front, side, gripperPOV]}
train:
  teacher: runs/mt10
  max_minutes: 14
eval:
  every_steps: 100_000
