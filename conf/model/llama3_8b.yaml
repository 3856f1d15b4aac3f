# @package _global_
# The shape of Llama 3 8B, with random weights. Nothing is downloaded.
model:
  kind: decoder
  layers: 32
  hidden: 4096
  heads: 32
  kv_heads: 8
  ffn: 14336
  vocab: 128256
  context: 8192
  rope_theta: 500000
batch:
  default_size: 1024
data:
  seq_len: 4096
