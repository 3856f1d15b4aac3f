kind: torchrun
