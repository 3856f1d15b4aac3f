"""Imported once by each fork server, so that new ranks start at once."""

import os

from trainyard_plugins.base.host_memory import reuse_pages
from trainyard_plugins.process.start_up import import_ahead

reuse_pages()
os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1")
OURS = ("engines.deepspeed.engine", "models.hf.model", "models.hf.survey.answer", "models.converters.lora")
OURS += ("training.job", "verification.verdict")
import_ahead(["torch._dynamo", "pytest", "tests.support.plans", *(f"trainyard_plugins.{name}" for name in OURS)])
