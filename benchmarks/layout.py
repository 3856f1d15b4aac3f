"""A peer runs one known layout, so ours is not left to be chosen. A later override wins."""

PLAIN = [
    *("parallel.cp=1", "parallel.tp=1", "parallel.pp=1", "parallel.ep=1", "sharding.stage=1", "sharding.overlap=false"),
    *("sharding.offload_optimizer=false", "sharding.offload_param=false", "train.recompute=false"),
    *("train.compile=false", "precision.main_grad=false"),
]
