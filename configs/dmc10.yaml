# Ten DeepMind Control tasks in one policy, in an hour on two CPU cores. Needs the extra `dmc`.
tasks: DMC10
network:
  hidden: [256, 256]  # one actor drives all the bodies
  critic_hidden: [256, 256]
  critic_family: separate
train:
  max_minutes: 59
  balance: success  # tasks with a lower normalised return get more steps
  updates_per_step: 0.01  # updates cost more than steps here, so each update gets many new steps
  spare_updates_per_step: 0.015
sac:
  batch_size: 640  # 64 transitions for each task's critics
  objective: categorical
