# Added under any recipe when all tasks run on hardware or in users' own loops. Workers have nothing to simulate.
workers:
  collectors: 0
  evaluators: 0
