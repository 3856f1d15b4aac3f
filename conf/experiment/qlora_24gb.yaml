# @package _global_
# QLoRA of a model of 7 billion parameters on one 24 GB card. Add data=chat data.path=FILE.
defaults:
  - override /model: hf

model:
  path: Qwen/Qwen2.5-7B-Instruct
  quantize: nf4
cluster:
  gpu: rtx4090_24gb
