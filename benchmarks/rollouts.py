"""GRPO on one CPU rank: Trainyard against TRL's GRPOTrainer.

    python -m benchmarks.rollouts [--steps 2] [--model HuggingFaceTB/SmolLM2-135M-Instruct]

Each contender is a process of its own with one thread: fp32, AdamW, DAPO's loss, no KL term, no recomputation. A step
has 4 prompts of mixed lengths with 8 completions each, of up to 48 tokens. The reward differs within every group, so
none is left out of training. The clock runs over all steps, and not over loading or tokenising.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

from benchmarks.race import markdown_table

PROMPTS, SAMPLES, MAX_TOKENS, LR = 4, 8, 48, 1e-6
CONTENDERS = ("Trainyard", "TRL")
ASKS = (
    "Give this a title of three words.",
    "Is this about trains? Say yes or no.",
    "Retell this.",
    "What is it about?",
)


def write_prompts(path: Path, count: int) -> None:
    draw, words = random.Random(0), (files("trainyard") / "sample.txt").read_text().split()
    with path.open("w") as file:
        for number in range(count):
            length = min(150, round(draw.lognormvariate(3.4, 0.8)))
            start = draw.randrange(len(words) - length)
            text = f"{' '.join(words[start : start + length])}\n\n{ASKS[number % len(ASKS)]}"
            print(json.dumps({"prompt": [{"role": "user", "content": text}]}), file=file)


def ours(model: str, prompts: Path) -> Callable[[], float]:
    import torch.distributed as dist

    from trainyard.launch.start import check_and_prepare
    from trainyard.resolver.checker import Checker
    from trainyard_plugins.training.trainer import Trainer

    words = f"model=hf task=grpo data=prompts batch.global_size={PROMPTS} rollout.max_tokens={MAX_TOKENS}".split()
    words += [f"model.path={model}", f"data.path={prompts}", f"optimizer.lr={LR}", "cluster.device=cpu"]
    words += ["task.rewards=[trainyard_plugins.verification.stand_ins:arbitrary_reward]"]
    report = check_and_prepare(Checker(launching=True), [*words, f"data.cache_dir={prompts.parent}"])
    plan = report.plan
    assert plan, report.findings
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    dist.init_process_group("gloo", init_method=f"file://{prompts.parent}/store", rank=0, world_size=1)
    trainer = Trainer(plan)
    trainer.prepare()
    return lambda: sum(trainer.step()["completion_tokens"] for _ in range(plan.steps)) / plan.steps


def trl(model: str, prompts: Path) -> Callable[[], float]:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from trainyard_plugins.verification.stand_ins import arbitrary_reward

    config = GRPOConfig(
        str(prompts.parent / "trl"),
        per_device_train_batch_size=SAMPLES,
        gradient_accumulation_steps=PROMPTS,
        num_generations=SAMPLES,
        max_completion_length=MAX_TOKENS,
        num_train_epochs=1,
        learning_rate=LR,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        logging_steps=1,
        model_init_kwargs={"dtype": "float32"},
    )
    dataset = Dataset.from_list([json.loads(line) for line in prompts.read_text().splitlines()])
    trainer = GRPOTrainer(model, arbitrary_reward, config, train_dataset=dataset)

    def train() -> float:
        trainer.train()
        lengths = [line["completions/mean_length"] for line in trainer.state.log_history if "reward" in line]
        return sum(lengths) / len(lengths)

    return train


def measured(contender: str, model: str, steps: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        write_prompts(prompts := Path(folder, "prompts.jsonl"), steps * PROMPTS)
        train = (ours if contender == "Trainyard" else trl)(model, prompts)
        started, cpu_started = time.perf_counter(), time.process_time()
        result = {"tokens": train(), "seconds": time.perf_counter() - started, "cpu": time.process_time() - cpu_started}
    return result | {"peak_kib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--contender", choices=CONTENDERS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contender:
        print("\n" + json.dumps(measured(arguments.contender, arguments.model, arguments.steps)))
        return
    results, count = {}, arguments.steps * PROMPTS * SAMPLES
    for name in CONTENDERS:
        command = [sys.executable, "-m", "benchmarks.rollouts", *sys.argv[1:], "--contender", name]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
        results[name] = json.loads(done.stdout.splitlines()[-1])
    header = ["", "completions/s", "completions/CPU s", "their tokens", "Trainyard's gain, by CPU time", "peak GiB"]
    rows = [
        [
            name,
            count / one["seconds"],
            count / one["cpu"],
            one["tokens"],
            one["cpu"] / results["Trainyard"]["cpu"],
            one["peak_kib"] / 2**20,
        ]
        for name, one in results.items()
    ]
    print(markdown_table(header, rows))


if __name__ == "__main__":
    main()
