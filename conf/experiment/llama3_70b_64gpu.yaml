# @package _global_
# Llama 3 70B on eight nodes of eight H100s. Add cluster=slurm or cluster=ssh, and your data.
defaults:
  - override /model: llama3_70b

cluster:
  gpu: h100_80gb
  nodes: 8
  procs_per_node: 8
