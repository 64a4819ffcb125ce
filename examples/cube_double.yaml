# OGBench's five tasks with two cubes, in one policy. Needs the extra `tasks`, and the demonstrations:
#   python examples/cubes.py double --episodes 100
tasks:
  - {name: double-1, gym: "ogbench:cube-double-singletask-task1-v0"}
  - {name: double-2, gym: "ogbench:cube-double-singletask-task2-v0"}
  - {name: double-3, gym: "ogbench:cube-double-singletask-task3-v0"}
  - {name: double-4, gym: "ogbench:cube-double-singletask-task4-v0"}
  - {name: double-5, gym: "ogbench:cube-double-singletask-task5-v0"}
demonstrations: [demos/double]
network:
  hidden: [256, 256]  # one actor clones 500 demonstrations
train:
  max_minutes: 15
