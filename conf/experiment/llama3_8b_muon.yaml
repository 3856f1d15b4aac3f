# @package _global_
# Llama 3 8B under Muon on one node of eight H100s. The embeddings have AdamW, with 8-bit moments and no decay.
# Add data=text data.path=FOLDER data.tokenizer=NAME.
defaults:
  - override /model: llama3_8b
  - override /optimizer: muon

cluster:
  gpu: h100_80gb
  procs_per_node: 8
optimizer:
  state_dtype: int8
  groups:
    - { pattern: embed_tokens, weight_decay: 0 }
