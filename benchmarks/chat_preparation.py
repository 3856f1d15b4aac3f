"""Preparing chats against TRL: from a file of JSON lines to packed sequences, with only the assistant's tokens learned.

    python -m benchmarks.chat_preparation [--records 4000] [--rounds 3]

Both take SmolLM2's tokenizer and run in this process in turns, so that neither pays for imports. TRL gets the training
twin of a template, as it needs generation blocks. Trainyard gets the original, and has to find the turns itself.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from trainyard.launch.start import check_and_prepare
from trainyard.plan.data import SAMPLE, SUMMARY
from trainyard.resolver.checker import Checker
from trainyard.storage import read_json

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQ_LEN = 8192
# The template, the most words in a message, and the most exchanges in a record.
CASES = {"short": ("smollm2", 20, 1), "long": ("smollm2", 300, 4), "tools": ("qwen2_5", 100, 4)}
PARAMETERS = {"type": "object", "properties": {"query": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "search", "description": "Searches.", "parameters": PARAMETERS}}]


def template_file(name: str) -> Path:
    trl = find_spec("trl")
    if trl is None or trl.origin is None:
        sys.exit("This benchmark needs TRL. Run: pip install trl")
    return Path(trl.origin).with_name("chat_templates") / f"{name}.jinja"


def write_input(path: Path, case: str, records: int) -> None:
    _, most_words, most_exchanges = CASES[case]
    chance, words = random.Random(0), SAMPLE.read_text().split()

    def prose(most: int = most_words) -> str:
        return " ".join(chance.choices(words, k=chance.randint(3, most)))

    with path.open("w") as file:
        for _ in range(records):
            messages: list[dict[str, Any]] = []
            for _ in range(chance.randint(1, most_exchanges)):
                messages.append({"role": "user", "content": prose()})
                if case == "tools":
                    call = {"type": "function", "function": {"name": "search", "arguments": {"query": prose(8)}}}
                    messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
                    messages.append({"role": "tool", "content": prose()})
                messages.append({"role": "assistant", "content": prose()})
            print(json.dumps({"messages": messages, "tools": TOOLS if case == "tools" else None}), file=file)


def ours(path: Path, template: str, scratch: str) -> int:
    """Prepares the file, and returns the number of learned tokens."""
    overrides = [f"data.path={path}", f"data.cache_dir={scratch}", f"data.seq_len={SEQ_LEN}", "data=chat"]
    overrides += [f"data.tokenizer={TOKENIZER}", f"data.chat_template={template_file(template)}"]
    overrides += ["model.vocab=49152", f"model.context={SEQ_LEN}", "data.overlong=cut"]  # as TRL does
    report = check_and_prepare(Checker(), overrides)
    if not report.plan or not report.plan.data:
        sys.exit(report.errors[0].message)
    return read_json(Path(report.plan.data.folder, SUMMARY))["train"]["counted_tokens"]


def trls(path: Path, template: str, scratch: str) -> Any:
    """Calls the step of SFTTrainer that prepares a dataset, without the model that the trainer would load."""
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    settings = SFTConfig(scratch, max_length=SEQ_LEN, packing=True, assistant_only_loss=True, use_cpu=True, bf16=False)
    source = template_file(f"{template}_training").read_text()
    trainer = SimpleNamespace(_tokenizer=tokenizer, chat_template=source, completion_only_loss=False)
    dataset = Dataset.from_json(str(path), cache_dir=scratch)
    return SFTTrainer._prepare_dataset(trainer, dataset, tokenizer, settings, True, None, "train")


def timed(prepare: Any, path: Path, template: str) -> tuple[float, float, int]:
    """Returns wall seconds, CPU seconds and the number of learned tokens."""
    with tempfile.TemporaryDirectory() as scratch:
        wall, cpu = time.perf_counter(), time.process_time()
        result = prepare(path, template, scratch)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        if not isinstance(result, int):
            result = sum(label != -100 for labels in result["labels"] for label in labels)
    return wall, cpu, result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--records", type=int, default=4000, help="of the long cases; the short one has five times more"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments, passed = parser.parse_args(), True
    import datasets

    datasets.disable_progress_bars()
    for case in arguments.cases:
        with tempfile.TemporaryDirectory() as folder:
            path, template = Path(folder, "chats.jsonl"), CASES[case][0]
            write_input(path, case, 10)
            for prepare in (ours, trls):
                timed(prepare, path, template)
            write_input(path, case, arguments.records * (5 if case == "short" else 1))
            rounds = [[timed(prepare, path, template) for prepare in (ours, trls)] for _ in range(arguments.rounds)]
        seconds = [statistics.median(pair[side][0] for pair in rounds) for side in (0, 1)]
        wall, cpu = (statistics.median(peer[clock] / own[clock] for own, peer in rounds) for clock in (0, 1))
        own, peer = rounds[0]
        print(
            f"{case:6} ours {seconds[0]:5.1f} s, TRL {seconds[1]:5.1f} s: {wall:.2f}x, and {cpu:.2f}x in CPU time. "
            f"Learned tokens: {own[2]:,} and {peer[2]:,}. {'ok' if wall >= 1 else 'MISSED'}",
            flush=True,
        )
        passed &= wall >= 1
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
