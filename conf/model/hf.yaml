# @package _global_
# Any Hugging Face causal language model. Set model.path.
model:
  kind: hf
batch:
  default_size: 24
