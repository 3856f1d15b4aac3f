# Keys that no file sets are chosen, or take their defaults from the schema: `trainyard explain KEY`.
defaults:
  - model: tiny
  - data: sample
  - task: causal_lm
  - precision: null
  - clipping: global_norm
  - optimizer: adamw
  - schedule: cosine
  - cluster: local
  - tracker: none
  - _self_
  - experiment: null
