"""GRPO on one CPU rank: Trainyard against TRL's GRPOTrainer.

    python -m benchmarks.rollouts [--steps 2] [--model HuggingFaceTB/SmolLM2-135M-Instruct]

Each contender is a process of its own with one thread: fp32, AdamW, DAPO's loss, no KL term, no recomputation. A step
has 4 prompts of mixed lengths with 8 completions each, of up to 48 tokens. The reward differs within every group, so
none is left out of training. The clock runs over all steps, and not over loading or tokenising.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

from benchmarks.apart import cpu_trainer, hand_in, results_of, speeds, timed, trl_settings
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
    words = f"model=hf task=grpo data=prompts batch.global_size={PROMPTS} rollout.max_tokens={MAX_TOKENS}".split()
    words += [f"model.path={model}", f"data.path={prompts}", f"optimizer.lr={LR}"]
    words += ["task.rewards=[trainyard_plugins.verification.stand_ins:arbitrary_reward]"]
    trainer = cpu_trainer(words, prompts.parent)
    plan = trainer.plan
    trainer.prepare()
    return lambda: sum(trainer.step()["completion_tokens"] for _ in range(plan.steps)) / plan.steps


def trl(model: str, prompts: Path) -> Callable[[], float]:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from trainyard_plugins.verification.stand_ins import arbitrary_reward

    config = GRPOConfig(
        per_device_train_batch_size=SAMPLES,
        gradient_accumulation_steps=PROMPTS,
        num_generations=SAMPLES,
        max_completion_length=MAX_TOKENS,
        logging_steps=1,
        **trl_settings(prompts.parent, LR),
    )
    dataset = Dataset.from_list([json.loads(line) for line in prompts.read_text().splitlines()])
    trainer = GRPOTrainer(model, arbitrary_reward, config, train_dataset=dataset)

    def train() -> float:
        trainer.train()
        lengths = [line["completions/mean_length"] for line in trainer.state.log_history if "reward" in line]
        return sum(lengths) / len(lengths)

    return train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--contender", choices=CONTENDERS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contender:
        with tempfile.TemporaryDirectory() as folder:
            write_prompts(prompts := Path(folder, "prompts.jsonl"), arguments.steps * PROMPTS)
            hand_in(tokens=timed((ours if arguments.contender == "Trainyard" else trl)(arguments.model, prompts)))
        return
    results = results_of("benchmarks.rollouts", CONTENDERS)
    header, rows = speeds(results, arguments.steps * PROMPTS * SAMPLES, "completions")
    print(markdown_table([*header, "their tokens"], [[*row, results[row[0]]["tokens"]] for row in rows]))


if __name__ == "__main__":
    main()
