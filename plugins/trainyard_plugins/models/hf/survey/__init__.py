"""Tries a transformers model, to learn how it can be run and split."""
