# @package _global_
# Llama 3 8B on one node of eight H100s. Add data=text data.path=FOLDER data.tokenizer=NAME.
defaults:
  - override /model: llama3_8b

cluster:
  gpu: h100_80gb
  procs_per_node: 8
