# @package _global_
# GRPO of a small chat model, which a CPU can do.
# Add data.path=FILE, whose records have a question and its answer.
defaults:
  - override /model: hf
  - override /data: prompts
  - override /task: grpo

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
task:
  rewards: [math]
rollout:
  max_tokens: 64
