"""Short runs on real ranks, and the same steps in plain transformers."""

import json

import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from tests.support.plans import plan_for
from tests.support.ranks import on_ranks
from trainyard.launch.start import write_plan
from trainyard.runs.checkpoints import checkpoint_path
from trainyard.runs.folder import RunFolder
from trainyard_plugins.base.batch import IGNORED
from trainyard_plugins.checkpoints.writer import write_checkpoint
from trainyard_plugins.training.trainer import Trainer
from trainyard_plugins.verification.comparison import global_batch

LR, MAX_NORM, STEPS = 0.5, 0.1, 2
# SGD with clipping active: Adam would hide a gradient that is wrong by a factor.
SETTINGS = [
    "cluster.device=cpu",
    "data.seq_len=24",
    "batch.global_size=8",
    "batch.micro_size=2",
    "optimizer=sgd",
    f"optimizer.lr={LR}",
    "optimizer.momentum=0",
    "optimizer.weight_decay=0",
    f"clipping.max_norm={MAX_NORM}",
    "schedule=constant",
    "schedule.warmup_steps=0",
    f"train.steps={STEPS}",
    "model.dropout=0",
]


def short_documents(folder):
    """Of unequal lengths, several to a row."""
    words = "the night train left the yard with coal for the coast and came back empty".split()  # noqa: SIM905
    texts = (" ".join(words[n % 11 : n % 11 + 1 + n % 4]) for n in range(80))
    (path := folder / "documents.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return ["data=text", f"data.path={path}", "data.tokenizer=bytes"]


def train_on_rank(plan):
    trainer, folder = Trainer(plan), RunFolder(plan.config.run.dir)
    records = [trainer.step() for _ in range(plan.steps)]
    batches = [global_batch(trainer, step) for step in range(plan.steps)]
    if dist.get_rank() == 0:
        write_plan(plan, folder)
    write_checkpoint(checkpoint_path(folder.checkpoints, plan.steps), trainer.snapshot(), trainer.mesh.host)
    trainer.close()
    return records, batches


def train(run, ranks, *overrides):
    """Each step's metrics, and its global batch."""
    data = short_documents(run.parent)
    plan = plan_for(*data, *SETTINGS, f"run.dir={run}", f"cluster.procs_per_node={ranks}", *overrides)
    return on_ranks(ranks, train_on_rank, plan)[0]


def load(folder):
    model, found = AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager", output_loading_info=True
    )
    assert not any(found.values()), found
    return model


def documents(batches):
    for batch in batches:
        for tokens, labels, positions in zip(batch["input_ids"], batch["labels"], batch["position_ids"], strict=True):
            cuts = (positions == 0).nonzero().flatten()[1:].tolist()
            yield from zip(tokens.tensor_split(cuts), labels.tensor_split(cuts), strict=True)


def mean_loss(model, batches):
    """The model sees each document alone, so it cannot attend to another."""
    pairs = [(tokens, labels) for tokens, labels in documents(batches) if (labels != IGNORED).any()]
    logits = torch.cat([model(input_ids=tokens[None], use_cache=False).logits[0] for tokens, _ in pairs])
    # In float64: over a real vocabulary, torch's fp32 softmax loses the smallest terms of its sum.
    return F.cross_entropy(logits.double(), torch.cat([labels for _, labels in pairs]))


def plain_steps(model, steps):
    """Trains the model in place. Each step's loss and gradient norm."""
    trained, measures = [parameter for parameter in model.parameters() if parameter.requires_grad], []
    optimizer = torch.optim.SGD(trained, LR)
    for batches in steps:
        optimizer.zero_grad()
        (loss := mean_loss(model.eval(), batches)).backward()
        measures += [loss.item(), torch.nn.utils.clip_grad_norm_(trained, MAX_NORM).item()]
        assert measures[-1] > MAX_NORM
        optimizer.step()
    return measures


def measures(records):
    return [record[name] for record in records for name in ("loss", "grad_norm")]


def flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()]).double()


def update_error(ours, plain, start):
    return float((flat(ours) - flat(plain)).norm() / (flat(plain) - flat(start)).norm())
