# Soft Modularization, with a shallow, narrow network and the recipe `metaworld`: MT10 in 20 minutes on two CPU cores.
tasks: MT10
network:
  family: soft_modules
  hidden: [128]
  critic_hidden: [128]
  kwargs:
    module_layers: 2
    modules: 2
    module_width: 64
    router_hidden: [32]
train:
  total_steps: 20_000_000
  max_minutes: 19
sac:
  temperature_weights: true
