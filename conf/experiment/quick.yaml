# @package _global_
# A few seconds on two ranks: shows that an installation works.
cluster:
  procs_per_node: 2
train:
  steps: 10
