# Added under any recipe when a task runs on hardware or in a user's own loop.
sac:
  imitation: 1  # of a person's corrections
eval:
  final_scores: false  # they would take the robot's time
