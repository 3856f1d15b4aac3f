# @package _global_
# The shape of Llama 3 70B, with random weights. Nothing is downloaded.
model:
  kind: decoder
  layers: 80
  hidden: 8192
  heads: 64
  kv_heads: 8
  ffn: 28672
  vocab: 128256
  context: 8192
  rope_theta: 500000
batch:
  default_size: 1024
data:
  seq_len: 4096
