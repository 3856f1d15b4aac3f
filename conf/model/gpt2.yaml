# @package _global_
# The shape of GPT-2 small, with random weights.
defaults:
  - hf
  - _self_

model:
  path: openai-community/gpt2
  pretrained: false
