"""Runs and sweeps on Kubernetes, whose submitter need not see the run folder."""
