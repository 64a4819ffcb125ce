# Added to any recipe when a task runs on hardware or in a user's own loop.
policy:
  history: 4  # real actions are late, by up to three periods in a cheap arm, and real sensors give no velocities
sac:
  imitation: 1  # the weight of behaviour cloning on a person's corrections
  horizon_growth: 1  # a robot has too few episodes to show that its horizon is too short
eval:
  final_scores: false  # the extra evaluations at the end of a run would take the robot's time
