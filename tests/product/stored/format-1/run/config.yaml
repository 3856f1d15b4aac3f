# The resolved config, format 1. The workers obey plan.json.
model:
  kind: decoder
  _target_: null
  path: null
  layers: 1
  hidden: 8
  heads: 2
  kv_heads: 2
  ffn: 4
  vocab: null
  context: 2048
  rope_theta: 10000.0
  norm_eps: 1.0e-05
  tie_embeddings: true
  experts: 2
  experts_per_token: 2
  aux_loss_weight: 0.01
  dropout: null
lora:
  rank: 0
data:
  kind: text
  path: text.txt
  column: null
  encoding: null
  seq_len: 8
  packing: true
  tokenizer: null
  eval_path: null
  eval_fraction: 0.0
  cache_dir: null
  _target_: null
task:
  kind: causal_lm
  _target_: null
parallel:
  dp: null
  tp: 2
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
  lr: 0.01
  weight_decay: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  fused: true
schedule:
  kind: constant
  warmup_steps: 2
batch:
  global_size: 4
  micro_size: null
  accumulation: null
train:
  steps: 3
  epochs: null
  seed: 0
  recompute: false
  compile: false
  eval_every: 0
  profile_step: null
  init_from: null
checkpoint:
  every: 500
  keep: 2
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
  dir: run
tracker:
  kind: none
  _target_: null
sweep:
  params: {}
  metric: loss
  goal: min
  concurrency: null
  max_failures: 5
  trials: null
check:
  rules: []
  waive: []
  device_memory_gib: null
  host_memory_gib: null
deepspeed: {}
