"""A Llama with random weights, its random documents, and ranks to train it on."""

import json
import logging
import multiprocessing
import os
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np

from benchmarks.layout import PLAIN
from trainyard.host.cores import usable_cores
from trainyard.launch.start import check_and_prepare
from trainyard.plan import Plan
from trainyard.resolver.checker import Checker
from trainyard_plugins.base.host_memory import reuse_pages

KINDS = ("hf", "llama")  # transformers' own code, and the built-in decoder


@dataclass(frozen=True)
class Llama:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn: int
    vocab: int
    tied: bool = False

    def plans(self, folder: Path, row: int, document: int, rows: int, overrides: Sequence[str]) -> dict[str, Plan]:
        """Returns a Plan for each kind of model, with enough documents to fill `rows` rows."""
        config = {
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "intermediate_size": self.ffn,
            "vocab_size": self.vocab,
            "tie_word_embeddings": self.tied,
            "max_position_embeddings": 1 << 17,
        }
        (folder / "config.json").write_text(json.dumps(config))
        tokens = folder / f"tokens-{row}-{document}.npy"
        np.save(tokens, np.random.default_rng(0).integers(self.vocab, size=(rows * row // document + 1, document)))
        common = [f"model.path={folder}", "model.pretrained=false", "train.steps=1000", *PLAIN, *overrides]
        common += ["data=tokens", f"data.path={tokens}", f"data.seq_len={row}", f"data.cache_dir={folder / 'cache'}"]
        return {kind: _plan([f"model={kind}", *common]) for kind in KINDS}


def _plan(overrides: list[str]) -> Plan:
    report = check_and_prepare(Checker(launching=True), overrides)
    if report.plan is None:
        raise SystemExit("\n".join(finding.message for finding in report.errors))
    return report.plan


TINY = Llama(layers=2, hidden=64, heads=4, kv_heads=2, ffn=128, vocab=512)
SMALL = Llama(layers=4, hidden=384, heads=6, kv_heads=2, ffn=1024, vocab=8192)
LARGE = Llama(layers=16, hidden=2048, heads=32, kv_heads=8, ffn=8192, vocab=128_256, tied=True)  # Llama 3.2 1B


class Ranks:
    """Processes that each hold an object of the class at the import path `make`, and call its methods when told to."""

    def __init__(self, count: int, device: str, make: str, *arguments: object, as_agent: bool) -> None:
        """With `as_agent` the allocator is set as Trainyard's agent sets it. Otherwise it is as under torchrun."""
        self.folder, context = TemporaryDirectory(), multiprocessing.get_context("spawn")
        self.pipes, self.processes = [], []
        for rank in range(count):
            ours, theirs = context.Pipe()
            threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, usable_cores() // count))
            variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "OMP_NUM_THREADS": threads}
            variables |= {"DS_ACCELERATOR": device, "GLOO_SOCKET_IFNAME": "lo"}
            job = (theirs, variables, self.folder.name, as_agent, make, arguments)
            process = context.Process(target=_serve, args=job)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def call(self, method: str) -> Any:
        """Returns the first rank's result, once all ranks have theirs."""
        for pipe in self.pipes:
            pipe.send(method)
        results = [pipe.recv() for pipe in self.pipes]
        return results[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def _serve(pipe: Connection, variables: dict[str, Any], folder: str, as_agent: bool, make: str, arguments: Any) -> None:
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.dup2(2, 1)  # the standard output is for the tables
    if as_agent:
        reuse_pages()
    import torch  # only now: it reads the variables as it is imported
    import torch.distributed as dist

    rank, is_cuda = variables["RANK"], variables["DS_ACCELERATOR"] == "cuda"
    if is_cuda:
        torch.cuda.set_device(rank)
    backend = "nccl" if is_cuda else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=variables["WORLD_SIZE"])
    logging.disable(logging.WARNING)
    held = resolve_name(make)(*arguments)
    while True:
        result = getattr(held, pipe.recv())()
        if is_cuda:
            torch.cuda.synchronize()
        pipe.send(result)
