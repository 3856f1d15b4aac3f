"""DPO on one CPU rank: Trainyard against TRL's DPOTrainer.

    python -m benchmarks.preference [--pairs 32] [--model HuggingFaceTB/SmolLM2-135M-Instruct]

Each contender is a process of its own with one thread, and makes one pass over the same pairs: fp32, AdamW, clipping
at 1, no recomputation. The clock runs over the reference's pass and all steps, and not over loading or tokenising.
TRL pads each batch of four pairs, half its default, to the longest. Trainyard packs about as many into one row.
"""

import argparse
import json
import math
import random
import tempfile
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

from benchmarks.apart import cpu_trainer, hand_in, results_of, speeds, timed, trl_settings
from benchmarks.fine_tuning import ANSWER_WORDS, MOST_WORDS, QUESTION_WORDS, SPREAD
from benchmarks.layout import PLAIN
from benchmarks.race import markdown_table

PAIRS_IN_A_BATCH, SEQ_LEN, LR = 4, 1024, 5e-6
CONTENDERS = ("Trainyard", "TRL", "TRL, precomputed reference")


def write_records(path: Path, count: int, sides: list[str]) -> None:
    """Each has a prompt, and an answer under each name in `sides`."""
    draw, words = random.Random(0), (files("trainyard") / "sample.txt").read_text().split()

    def message(role: str, median: int) -> list[dict[str, str]]:
        length = min(MOST_WORDS, math.ceil(draw.lognormvariate(math.log(median), SPREAD)))
        start = draw.randrange(len(words) - length)
        return [{"role": role, "content": " ".join(words[start : start + length])}]

    with path.open("w") as file:
        for _ in range(count):
            answers = {side: message("assistant", ANSWER_WORDS) for side in sides}
            print(json.dumps({"prompt": message("user", QUESTION_WORDS), **answers}), file=file)


def ours(model: str, pairs: Path) -> Callable[[], object]:
    words = f"model=hf task=dpo data=preference data.seq_len={SEQ_LEN} batch.global_size=1 train.epochs=1".split()
    trainer = cpu_trainer(
        [*words, f"model.path={model}", f"data.path={pairs}", f"optimizer.lr={LR}", *PLAIN], pairs.parent
    )
    return lambda: [trainer.step() for _ in range(trainer.plan.steps)]


def trl(model: str, pairs: Path, precomputes: bool) -> Callable[[], object]:
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    config = DPOConfig(
        per_device_train_batch_size=PAIRS_IN_A_BATCH,
        max_length=SEQ_LEN,
        precompute_ref_log_probs=precomputes,
        **trl_settings(pairs.parent, LR),
    )
    dataset = Dataset.from_list([json.loads(line) for line in pairs.read_text().splitlines()])

    class Timed(DPOTrainer):
        def _precompute_ref_logps(self, *arguments: object, **options: object) -> object:
            return timed(lambda: DPOTrainer._precompute_ref_logps(self, *arguments, **options))

    return Timed(model, args=config, train_dataset=dataset).train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=32)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--contender", choices=CONTENDERS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contender:
        with tempfile.TemporaryDirectory() as folder:
            pairs, name = Path(folder, "pairs.jsonl"), arguments.contender
            write_records(pairs, arguments.pairs, ["chosen", "rejected"])
            timed(ours(arguments.model, pairs) if name == "Trainyard" else trl(arguments.model, pairs, name != "TRL"))
        hand_in()
    else:
        print(markdown_table(*speeds(results_of("benchmarks.preference", CONTENDERS), arguments.pairs, "pairs")))


if __name__ == "__main__":
    main()
