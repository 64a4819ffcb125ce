# Ten DeepMind Control tasks in one policy, in an hour on two CPU cores. Needs the extra `dmc`.
tasks: DMC10
train:
  max_minutes: 59
