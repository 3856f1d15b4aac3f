# 0.85M parameters: trains in seconds on a laptop.
kind: decoder
layers: 4
hidden: 128
heads: 8
kv_heads: 4
