"""Imported once by the fork server, so that a new set of ranks starts at once."""

import gc
import importlib
import os

os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1")
for name in ("trainyard_plugins.engines.engine", "trainyard_plugins.models.hugging_face", "torch._dynamo"):
    importlib.import_module(name)
gc.freeze()
