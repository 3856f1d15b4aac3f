# The resolved config, format 1. The workers obey plan.json.
model:
  kind: decoder
  _target_: null
  path: null
  layers: 1
  hidden: 4
  heads: 1
  kv_heads: 1
  ffn: 4
  vocab: null
  context: 2048
  rope_theta: 10000.0
  norm_eps: 1.0e-05
  tie_embeddings: false
  experts: 0
  dropout: null
lora:
  rank: 0
data:
  kind: sample
  seq_len: 8
  tokenizer: null
  eval_fraction: 0.0
  cache_dir: null
  _target_: null
task:
  kind: causal_lm
  _target_: null
parallel:
  dp: null
  tp: 1
  pp: 1
  ep: 1
sharding:
  stage: 1
  overlap: false
  offload_optimizer: false
  offload_param: false
precision:
  dtype: fp32
  max_skips: 8
clipping:
  kind: global_norm
  max_norm: 1.0
optimizer:
  kind: adamw
  _target_: null
  lr: 0.0003
  weight_decay: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  fused: true
schedule:
  kind: cosine
  warmup_steps: null
  final_fraction: 0.1
batch:
  global_size: 2
  micro_size: null
  accumulation: null
train:
  steps: 2
  epochs: null
  seed: 0
  recompute: false
  compile: false
  eval_every: 0
  profile_step: null
  init_from: null
checkpoint:
  every: 500
  keep: 1
cluster:
  kind: local
  nodes: 1
  procs_per_node: null
  device: cpu
  gpu: null
  env: {}
  max_restarts: 0
  hang_timeout_seconds: 1800
  start_timeout_seconds: 600
run:
  dir: /home/user/sweep/points/0d9f179a32
tracker:
  kind: none
  _target_: null
sweep:
  params: {}
  metric: loss
  goal: min
  concurrency: 1
  max_failures: 5
  trials: null
check:
  waive: []
  device_memory_gib: null
  host_memory_gib: null
deepspeed: {}
