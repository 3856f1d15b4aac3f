# @package _global_
# A small chat model learns from its larger sibling, which a CPU can do.
# Add data.path=FILE with your chats. With data=prompts it learns on its own answers.
defaults:
  - override /model: hf
  - override /data: chat
  - override /task: distill

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
task:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
