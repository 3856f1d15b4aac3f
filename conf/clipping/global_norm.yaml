kind: global_norm
