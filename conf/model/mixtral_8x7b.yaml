# @package _global_
# The shape of Mixtral 8x7B, with random weights. Nothing is downloaded.
model:
  kind: decoder
  layers: 32
  hidden: 4096
  heads: 32
  kv_heads: 8
  ffn: 14336
  vocab: 32000
  context: 32768
  rope_theta: 1000000
  experts: 8
  aux_loss_weight: 0.02
batch:
  default_size: 1024
data:
  seq_len: 4096
