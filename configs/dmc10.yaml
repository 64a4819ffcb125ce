# Ten DeepMind Control tasks in one policy, in an hour on two CPU cores. Needs the extra `dmc`.
tasks: DMC10
network:
  hidden: [256, 256]  # one actor drives all the bodies
  critic_hidden: null  # as wide as the actor
  critic_family: separate
train:
  max_minutes: 59
  balance: success  # by normalised return
  updates_per_step: 0.01  # the learner is the limit, so each update gets many fresh steps
  spare_updates_per_step: 0.015
sac:
  batch_size: 640  # 64 rows for each task's critics
  objective: categorical
