# Added under any recipe when all tasks are from Meta-World, with `metaworld.goals: fixed`.
eval:
  episodes: 1  # further episodes would repeat the first exactly
