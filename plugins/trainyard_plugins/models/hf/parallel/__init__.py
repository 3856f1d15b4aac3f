"""Splits a transformers model over tp, cp and ep."""
