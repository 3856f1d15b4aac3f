# @package _global_
# DPO of a small chat model, which a CPU can do.
# Add data.path=FILE with your pairs, and data.eval_fraction=0.05 to hold some out.
defaults:
  - override /model: hf
  - override /data: preference
  - override /task: dpo

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
schedule:
  warmup_fraction: 0.1
