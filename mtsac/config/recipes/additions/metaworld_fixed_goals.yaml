# Added to any recipe when all tasks are from Meta-World and `metaworld.goals` is `fixed`.
eval:
  episodes: 1  # further episodes would repeat the first exactly
