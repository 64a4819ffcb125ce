# OGBench's five tasks with one cube, in one policy. Needs the extra `tasks`, and the demonstrations:
#   python examples/cubes.py single --episodes 20
tasks:
  - {name: single-1, gym: "ogbench:cube-single-singletask-task1-v0"}
  - {name: single-2, gym: "ogbench:cube-single-singletask-task2-v0"}
  - {name: single-3, gym: "ogbench:cube-single-singletask-task3-v0"}
  - {name: single-4, gym: "ogbench:cube-single-singletask-task4-v0"}
  - {name: single-5, gym: "ogbench:cube-single-singletask-task5-v0"}
demonstrations: [demos/single]
train:
  max_minutes: 15
