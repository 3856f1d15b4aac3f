"""One rank of each trainer that `against_fsdp` and `packing` time."""

from dataclasses import replace

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.profiler import profile
from transformers import AutoConfig, AutoModelForCausalLM

from trainyard.plan import Plan
from trainyard_plugins.data.corpus import Corpus
from trainyard_plugins.data.order import Order
from trainyard_plugins.training.callbacks.usage import peak_flops, step_flops
from trainyard_plugins.training.trainer import Trainer


class Ours(Trainer):
    def __init__(self, plan: Plan, document: int) -> None:
        super().__init__(plan)
        self.document = document

    def best_seconds(self) -> float:
        """Returns a step's time at the device's peak, with attention counted within the documents alone."""
        plan, data = self.plan, self.plan.config.data
        short = replace(plan, config=replace(plan.config, data=replace(data, seq_len=self.document)))
        flops = (step_flops(short) or 0) * data.seq_len / self.document
        return flops / (plan.world_size * peak_flops(plan.config.precision.dtype, self.mesh.device))

    def peak_mebibytes(self) -> int:
        """Returns the most that a step's allocations on the host, those inside kernels too, add to the state."""
        with profile(profile_memory=True) as profiler:
            self.step()
        events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
        held = peak = 0
        for event in sorted(events, key=lambda event: event.start_ns()):
            held += event.nbytes()
            peak = max(peak, held)
        return peak >> 20


class Peer:
    """transformers as its manual has it: positions that start again keep packed documents apart."""

    def __init__(self, plan: Plan) -> None:
        mesh = dist.init_device_mesh(plan.device, (plan.world_size,))
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16 if plan.device == "cuda" else None)
        with torch.device(plan.device):
            self.model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(plan.config.model.path))
        for block in self.model.model.layers:
            if plan.config.train.compile:
                block.compile()
            fully_shard(block, mesh=mesh, mp_policy=policy)
        fully_shard(self.model, mesh=mesh, mp_policy=policy)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), plan.config.optimizer.lr, fused=True)
        corpus = Corpus(plan)
        dealt = Order(plan, len(corpus)).micro_batches(0, dist.get_rank())
        self.batches = list(map(corpus.batch, dealt))
        self.count = sum(int((batch["labels"] >= 0).sum()) for batch in self.batches)
        self.device = plan.device

    def step(self) -> None:
        for batch in self.batches:
            batch = {name: tensor.to(self.device, non_blocking=True) for name, tensor in batch.items()}
            options = {"shift_labels": batch["labels"], "num_items_in_batch": self.count, "use_cache": False}
            self.model(**batch, **options).loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
