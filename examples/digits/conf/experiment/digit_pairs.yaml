# @package _global_
# The built-in decoder learns to write numbers in digits. Name pairs.jsonl in data.path.
defaults:
  - override /data: preference

task:
  kind: positive_preference
data:
  eval_fraction: 0.2
optimizer:
  lr: 1e-3
train:
  steps: 20
