# Added under any recipe when all tasks are batched simulators. Each worker holds a whole batch, with its own threads.
workers:
  collectors: 1
  evaluators: 1
