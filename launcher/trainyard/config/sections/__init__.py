"""The keys, by topic. Each is documented here and nowhere else."""
