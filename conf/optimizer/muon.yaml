kind: muon
lr: 1e-3
weight_decay: 0.1
