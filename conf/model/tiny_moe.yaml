defaults:
  - tiny
  - _self_

experts: 4
ffn: 128
