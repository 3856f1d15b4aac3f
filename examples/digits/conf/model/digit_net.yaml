kind: digit_net
args:
  channels: 16
