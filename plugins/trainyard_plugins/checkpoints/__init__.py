"""Checkpoints hold boxes of named tensors, so that any layout reads what any other wrote."""
