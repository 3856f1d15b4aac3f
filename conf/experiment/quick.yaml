# @package _global_
# A few seconds on two ranks: shows that an installation works.
cluster:
  procs_per_node: 2
sharding:
  stage: 2
optimizer:
  lr: 3e-3
train:
  steps: 10
