# The resolved config, format 1. The workers obey plan.json.
model:
  kind: decoder
  _target_: null
  path: null
  quantize: none
  freeze: []
  train_only: []
  layers: 1
  hidden: 16
  heads: 2
  kv_heads: 1
  ffn: null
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
  kind: chat
  path: chats.jsonl
  column: null
  encoding: null
  seq_len: 512
  packing: true
  tokenizer: null
  chat_template: null
  split_turns: false
  added_tokens: []
  quoted: null
  dataset: null
  max_records: null
  eval_path: null
  eval_fraction: 0.0
  cache_dir: null
  _target_: null
task:
  kind: causal_lm
  _target_: null
parallel:
  dp: null
  cp: 1
  tp: 1
  pp: 1
  ep: 1
sharding:
  stage: 1
  overlap: false
  offload_optimizer: false
  offload_param: false
precision:
  dtype: bf16
  level: O2
  fp8: none
  main_grad: false
  delay_scale: false
  max_skips: 8
clipping:
  kind: global_norm
  max_norm: 1.0
optimizer:
  kind: adamw
  _target_: null
  lr: 0.0003
  weight_decay: 0.01
  groups: []
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  state_dtype: fp32
  fused: true
schedule:
  kind: cosine
  warmup_steps: null
  warmup_fraction: null
  final_fraction: 0.1
batch:
  global_size: null
  micro_size: 12
  accumulation: null
  default_size: 48
train:
  steps: 100
  epochs: null
  seed: 0
  recompute: false
  compile: false
  on_spike: warn
  eval_every: 0
  evals_per_epoch: 0
  patience: null
  sample_prompts: []
  profile_step: null
  callbacks: []
  init_from: null
checkpoint:
  every: 96
  per_epoch: 0
  keep: 2
cluster:
  kind: local
  nodes: 1
  procs_per_node: null
  device: auto
  gpu: null
  network_gbit: null
  gpu_hour_price: null
  env: {}
  max_restarts: 0
  hang_timeout_seconds: 1800
  start_timeout_seconds: 600
run:
  dir: chat
tracker:
  kind: none
  _target_: null
check:
  rules: []
  waive: []
  device_memory_gib: null
  host_memory_gib: null
  calibration: null
  gpu_tflops: null
  gpu_fp32_tflops: null
  gpu_memory_gb_per_second: null
  gpu_link_gb_per_second: null
  gpu_capability: null
deepspeed: {}
