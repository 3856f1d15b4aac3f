kind: lion
lr: 1e-4
betas: [0.9, 0.99]
