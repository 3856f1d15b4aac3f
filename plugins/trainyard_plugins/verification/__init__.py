"""A run beside one plain fp32 process. The two share the data and the starting weights, and nothing else."""
