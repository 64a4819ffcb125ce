# OGBench's five tasks with two cubes, in one policy. Needs `pip install ogbench`, and the demonstrations:
#   python examples/cubes.py double --episodes 100
tasks:
  - {name: double-1, gym: "ogbench:cube-double-doubletask-task1-v0"}
  - {name: double-2, gym: "ogbench:cube-double-doubletask-task2-v0"}
  - {name: double-3, gym: "ogbench:cube-double-doubletask-task3-v0"}
  - {name: double-4, gym: "ogbench:cube-double-doubletask-task4-v0"}
  - {name: double-5, gym: "ogbench:cube-double-doubletask-task5-v0"}
demonstrations: [demos/double]
train:
  max_minutes: 60
