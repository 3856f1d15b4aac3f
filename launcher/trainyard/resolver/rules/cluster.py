"""Slurm and ssh."""
