# @package _global_
# Fine-tunes distilgpt2 on a CPU. Add data=text data.path=FILE for your own text.
defaults:
  - override /model: hf

model:
  path: distilbert/distilgpt2
