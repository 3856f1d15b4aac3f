# @package _global_
defaults:
  - override /model: digit_net
  - override /data: digits

task:
  kind: smoothed
optimizer:
  lr: 3e-3
train:
  steps: 150
  eval_every: 50
check:
  rules: [batch-within-digits]
