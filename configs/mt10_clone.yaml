# A weak policy for MT10, cloned from one scripted demonstration of each task. mt10_residual.yaml improves on it.
tasks: MT10
algorithm: imitation
demonstrations: [{scripted: 1}]
train:
  total_steps: 0
  offline_updates: 3000
