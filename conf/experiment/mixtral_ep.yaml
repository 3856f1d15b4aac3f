# @package _global_
# Mixtral 8x7B on four nodes of eight H100s, with one expert of each layer on each GPU of a node.
# Add cluster=slurm or cluster=ssh, and your data.
defaults:
  - override /model: mixtral_8x7b

cluster:
  gpu: h100_80gb
  nodes: 4
  procs_per_node: 8
parallel:
  ep: 8
