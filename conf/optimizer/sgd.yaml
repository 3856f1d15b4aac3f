kind: sgd
lr: 0.1
weight_decay: 0
