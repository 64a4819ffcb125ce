# MT10 from the success flag alone, by improving a base policy that mostly fails. Make that base first:
#   mtsac train --config mt10_clone.yaml --run-dir runs/clone
#   mtsac export runs/clone clone.onnx
tasks: MT10
metaworld: {reward_version: sparse}
policy:
  base: clone.onnx
  residual: 1.0  # the clone is far off on some tasks
train:
  max_minutes: 5
  stop_at: 0.99
