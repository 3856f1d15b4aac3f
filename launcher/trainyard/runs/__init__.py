"""The run folder: its formats, its lock, and the launch that fills it."""
