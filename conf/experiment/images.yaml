# @package _global_
# LoRA of a small vision-language model, which a CPU can do.
# Add data.path=FILE with your chats and their images.
defaults:
  - override /model: hf
  - override /data: chat

model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
lora:
  rank: 16
data:
  max_pixels: 262144  # one tile of 512 x 512, where its processor would make up to 17
