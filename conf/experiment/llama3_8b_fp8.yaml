# @package _global_
# Llama 3 8B in fp8 on four nodes of eight H100s.
# Needs the fp8 extra. Add cluster=slurm or cluster=ssh, and your data.
defaults:
  - override /model: llama3_8b

cluster:
  gpu: h100_80gb
  nodes: 4
  procs_per_node: 8
precision:
  fp8: tensorwise
