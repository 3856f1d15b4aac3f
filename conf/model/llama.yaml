# @package _global_
# Llama, Mistral or Mixtral weights in the built-in decoder, which gives them tp, pp and ep. Set model.path.
model:
  kind: decoder
  path: ???
batch:
  default_size: 24
