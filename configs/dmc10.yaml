# Ten DeepMind Control tasks in one policy, in an hour on two CPU cores. Needs the extra `dmc`.
tasks: DMC10
network:
  hidden: [256, 256]  # one actor drives all the bodies
  critic_family: separate
train:
  max_minutes: 59
  updates_per_step: 0.02
sac:
  batch_size: 640  # 64 rows for each task's critics
