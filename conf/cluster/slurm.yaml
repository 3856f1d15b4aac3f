kind: slurm
max_restarts: 3
