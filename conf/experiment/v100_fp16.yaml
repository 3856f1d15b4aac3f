# @package _global_
# A decoder of 1.2B parameters on eight V100s, which have no bf16. The delayed division keeps small
# fp16 gradients. Add data=text data.path=FOLDER data.tokenizer=NAME.
model:
  layers: 22
  hidden: 2048
  heads: 32
  kv_heads: 8
  ffn: 5632
  vocab: 50304
cluster:
  gpu: v100_32gb
  procs_per_node: 8
precision:
  delay_scale: true
  loss_scale:
    initial: 4096
