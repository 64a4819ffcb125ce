# Added to the general recipe when all actions of all tasks are discrete.
train:
  varied_warmup: false  # a choice has no size to vary, and LunarLander learned more slowly after held choices
