"""A run in an object store. It has the layout of a run folder, and a checkpoint's manifest is written last."""
