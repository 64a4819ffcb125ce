# Added to any recipe when all tasks are batched simulators.
# Each worker holds a whole batch of environments, with threads of its own, so one worker of each kind is enough.
workers:
  collectors: 1
  evaluators: 1
