"""The `deepspeed` escape hatch: which keys DeepSpeed knows, and which of them a user may set."""
