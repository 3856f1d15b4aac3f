"""Short runs that sample, on real ranks."""

import json
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from tests.support.commands import metrics
from tests.support.plans import plan_for
from tests.support.ranks import on_ranks
from trainyard.launch.start import write_plan
from trainyard.runs.folder import RunFolder
from trainyard_plugins.training import job
from trainyard_plugins.training.trainer import Trainer
from trainyard_plugins.verification.comparison import gather_weights

WORDS = "the night train left the yard with coal for the coast and came back empty".split()  # noqa: SIM905
PROMPTS = [{"prompt": " ".join(WORDS[n % 9 : n % 9 + 1 + n % 5]), "number": n} for n in range(24)]
REWARDS = Path(__file__).with_name("rewards.py")
LR = 0.2
# SGD: Adam would hide a gradient that is wrong by a factor.
SETTINGS = f"""cluster.device=cpu data=prompts batch.global_size=4 batch.micro_size=2 rollout.max_tokens=10
    rollout.samples=4 optimizer=sgd optimizer.lr={LR} optimizer.momentum=0 optimizer.weight_decay=0 clipping=none
    schedule=constant schedule.warmup_steps=0 train.steps=2""".split()
GRPO = ["task=grpo", f"task.rewards=[{REWARDS}:varied]"]
# Many bytes end a completion, so that their lengths differ.
STOPS = set(range(200, 230))


def write_prompts(path, records=PROMPTS):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return f"data.path={path}"


def rollout_plan(ranks, *overrides):
    return plan_for(*SETTINGS, f"cluster.procs_per_node={ranks}", *overrides)


def trainer_with_short_answers(plan):
    trainer = Trainer(plan)
    trainer.source.decoding.stops.update(STOPS)
    return trainer


def steps_on_rank(plan):
    trainer, steps = trainer_with_short_answers(plan), []
    for _ in range(plan.steps):
        record = trainer.step()
        steps.append((record, trainer.source.groups, gather_weights(trainer)))
    trainer.close()
    return steps if dist.get_rank() == 0 else None


def train(ranks, *overrides):
    """Each step's metrics, groups, and weights after it."""
    return on_ranks(ranks, steps_on_rank, rollout_plan(ranks, *overrides))[0]


def completions_of(steps):
    return [[group.completions for group in groups] for _, groups, _ in steps]


def run_job(plan, dies_in=None):
    """The step `dies_in` fails once it has sampled, as if the run had been killed there."""
    honest = Trainer._update

    def update(trainer, step, stop):
        result = honest(trainer, step, stop)
        assert step != dies_in, "killed"
        return result

    with mock.patch.object(Trainer, "_update", update):
        try:
            job.train(plan, RunFolder(plan.config.run.dir), bool)
        except AssertionError:
            assert dies_in


def launch(ranks, folder, *overrides, dies_in=None):
    plan = rollout_plan(ranks, *GRPO, f"run.dir={folder}", *overrides)
    write_plan(plan, RunFolder(folder))
    on_ranks(ranks, run_job, plan, dies_in)
    return metrics(folder)
