"""The user's own DeepSpeed keys."""
