# @package _global_
# A billion parameters on 100B tokens, on eight H100s, at a steady rate that a decay can branch from.
# Its rate holds at any model.hidden, so find it at 256: see docs/pretraining.md.
# Add data=tokens data.path=SHARDS data.tokenizer=NAME.
defaults:
  - override /schedule: constant

model:
  layers: 20
  hidden: 2048
  heads: 16
  kv_heads: 4
  base_width: 256
  base_head_dim: 16
batch:
  global_size: 256
data:
  seq_len: 2048
schedule:
  warmup_steps: 500
train:
  tokens: 1e11
cluster:
  gpu: h100_80gb
  procs_per_node: 8
