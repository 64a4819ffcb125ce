# Added for off-policy algorithms under `train.total_steps: 0`, when the run learns from its demonstrations alone.
train:
  offline_updates: 50_000
sac:
  imitation: 12  # with no new steps to correct the critics, a weight of 4 lets them lead a walking body off its data
  final_imitation: 0.4  # online, the actor may outgrow its data. With 0.02, a walking body has spells of falling
