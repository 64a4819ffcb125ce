# Added to the general recipe when all actions of all tasks are discrete.
train:
  varied_warmup: false  # a discrete action has no size to vary, and holding it has shown no gain
