# Added to any recipe when all tasks run on hardware or in users' own loops.
# Workers would have nothing to simulate.
workers:
  collectors: 0
  evaluators: 0
