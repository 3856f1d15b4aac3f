"""Engines take whole steps. Only `adapters/` and `patches.py` touch the private parts of DeepSpeed."""
