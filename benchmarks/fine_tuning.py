"""Fine-tuning on two CPU ranks: `trainyard train` against the Hugging Face Trainer with DeepSpeed ZeRO-2.

    python -m benchmarks.fine_tuning [--cases text chat] [--steps 5]

Each contender is a whole command, watched from outside. Both have fp32, AdamW, clipping at 1, no dropout,
the same buckets and one thread a rank. The first step counts towards the start, and not towards the speed.

text  distilgpt2 on the very same full-length batches, which both find tokenised.
chat  SmolLM2-135M-Instruct, one epoch of the same conversations, which both tokenise themselves. The Trainer
      pads each micro-batch to its longest; Trainyard packs about as many conversations into one row.
"""

import argparse
import importlib
import json
import math
import os
import random
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import psutil

from benchmarks.layout import PLAIN
from benchmarks.race import markdown_table

RANKS, LR = 2, 5e-5
MODELS = {"text": "distilbert/distilgpt2", "chat": "HuggingFaceTB/SmolLM2-135M-Instruct"}
SEQ_LEN = {"text": 256, "chat": 512}
ROWS = {"text": 2, "chat": 1}  # in a micro-batch
CONVERSATIONS = 4  # in a micro-batch of the Trainer's, which is half its default
# Log-normal lengths, in words. With the template, a conversation has about 120 tokens.
QUESTION_WORDS, ANSWER_WORDS, SPREAD, MOST_WORDS = 14, 36, 0.8, 170


@dataclass(frozen=True)
class Result:
    tokens_per_second: float  # counted ones
    tokens_per_cpu_second: float  # steadier on a busy machine
    peak_bytes: int
    seconds_to_first_step: float
    losses: list[float]


def watch(command: Sequence[str], metrics: Path, steps: int) -> Result:
    """Peak memory is the sum of each process's highest resident size, up to the last step."""
    log = metrics.parent.with_suffix(".log")
    environment = os.environ | {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
    peaks: dict[int, int] = {}
    cpu: dict[int, float] = {}
    marks: list[tuple[float, float]] = []  # when each step was seen to have ended, and the CPU time by then
    started = time.perf_counter()
    with log.open("w") as output, psutil.Popen(command, stdout=output, stderr=output, env=environment) as root:
        while len(marks) < steps and root.poll() is None:
            time.sleep(0.05)
            with suppress(psutil.Error, OSError, IndexError):  # a process has just ended
                for process in (root, *root.children(recursive=True)):
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peaks[process.pid] = 1024 * int(status.split("VmHWM:")[1].split()[0])
                    cpu[process.pid] = sum(process.cpu_times()[:2])
            done = metrics.read_text().count("\n") if metrics.exists() else 0
            marks += [(time.perf_counter() - started, sum(cpu.values()))] * (done - len(marks))
    if root.returncode or len(marks) < steps:
        raise SystemExit(f"{' '.join(command)} failed:\n{log.read_text()[-4000:]}")
    records = [json.loads(line) for line in metrics.read_text().splitlines()]
    tokens = sum(r.get("tokens") or r["tokens_per_second"] * r["step_seconds"] for r in records[1:])
    seconds, cpu_seconds = (last - first for first, last in zip(marks[0], marks[-1], strict=True))
    losses = [record["loss"] for record in records]
    return Result(tokens / seconds, tokens / cpu_seconds, sum(peaks.values()), marks[0][0], losses)


def write_data(case: str, folder: Path, steps: int) -> Path:
    words, generator = files("trainyard").joinpath("sample.txt").read_text().split(), random.Random(0)

    def passage(length: int) -> str:
        start = generator.randrange(len(words))
        return " ".join(words[(start + index) % len(words)] for index in range(length))

    def turn(role: str, median: int) -> dict[str, str]:
        length = math.ceil(generator.lognormvariate(math.log(median), SPREAD))
        return {"role": role, "content": passage(min(length, MOST_WORDS))}

    records: list[dict[str, Any]] = [{"text": passage(steps * RANKS * ROWS[case] * SEQ_LEN[case])}]
    if case == "chat":
        count = steps * RANKS * CONVERSATIONS
        records = [{"messages": [turn("user", QUESTION_WORDS), turn("assistant", ANSWER_WORDS)]} for _ in range(count)]
    (path := folder / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def race(case: str, folder: Path, steps: int) -> tuple[Result, Result]:
    from trainyard.launch.start import check_and_prepare
    from trainyard.resolver.checker import Checker

    overrides = [
        *PLAIN,
        *("model=hf", f"model.path={MODELS[case]}", "model.dropout=0", f"data={case}"),
        *(f"data.path={write_data(case, folder, steps)}", f"data.seq_len={SEQ_LEN[case]}"),
        *("cluster.device=cpu", f"cluster.procs_per_node={RANKS}", "sharding.stage=2"),
        *(f"batch.micro_size={ROWS[case]}", "batch.accumulation=1", f"data.cache_dir={folder / 'tokens'}"),
        *(f"optimizer.lr={LR}", "optimizer.weight_decay=0", "schedule=constant", "schedule.warmup_steps=0"),
        "data.keep_tail=false" if case == "text" else "data.overlong=cut",  # as the Trainer's data
        f"train.steps={steps}" if case == "text" else "train.epochs=1",
    ]
    plan = check_and_prepare(Checker(launching=True), overrides).plan
    if plan is None:
        raise SystemExit(f"This is refused: trainyard check {' '.join(overrides)}")
    (folder / "trainer").mkdir()
    zero = plan.deepspeed["zero_optimization"]
    (folder / "trainer" / "job.json").write_text(json.dumps({"case": case, "steps": steps, "zero": zero}))
    if case == "text":
        _write_rows(plan, folder / "trainer" / "rows.json")
    else:
        overrides.append(f"data.cache_dir={folder / 'no-tokens-yet'}")
    ours = [sys.executable, "-m", "trainyard", "train", *overrides, f"run.dir={folder / 'ours'}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={RANKS}"]
    theirs = [*torchrun, "-m", "benchmarks.fine_tuning", "--trainer-rank", str(folder / "trainer")]
    return (
        watch(ours, folder / "ours" / "metrics.jsonl", plan.steps),
        watch(theirs, folder / "trainer" / "metrics.jsonl", steps),
    )


def _write_rows(plan: Any, path: Path) -> None:
    from trainyard_plugins.data.corpus import Corpus
    from trainyard_plugins.data.order import Order

    corpus = Corpus(plan)
    batch = corpus.batch(list(map(Order(plan, len(corpus)).sample, range(plan.steps * plan.batch.global_size))))
    pairs = zip(batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True)
    path.write_text(json.dumps([{"input_ids": ids, "labels": ids, "shift_labels": labels} for ids, labels in pairs]))


def _tokenised(tokenizer: Any, messages: list[dict[str, str]]) -> dict[str, list[int]]:
    """The answer and its stop token count. The line break that the template adds after it does not."""
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    tokens = tokenizer.apply_chat_template(messages)["input_ids"][:-1][: SEQ_LEN["chat"]]
    return {"input_ids": tokens, "labels": [-100] * len(prompt) + tokens[len(prompt) :]}


def trainer_rank(folder: Path) -> None:
    """One rank of the Trainer, used as its documentation has it."""
    import deepspeed
    import transformers as hf

    # An op for inference that takes over a minute to compile. Trainyard leaves it out too.
    vars(importlib.import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None
    job = json.loads((folder / "job.json").read_text())
    case, path = job["case"], MODELS[job["case"]]
    if case == "text":
        rows, collator = json.loads((folder / "rows.json").read_text()), hf.default_data_collator
        options = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    else:
        tokenizer, lines = hf.AutoTokenizer.from_pretrained(path), (folder.parent / "data.jsonl").read_text()
        rows = [_tokenised(tokenizer, json.loads(line)["messages"]) for line in lines.splitlines()]
        collator, options = hf.DataCollatorForSeq2Seq(tokenizer), {}
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    arguments = hf.TrainingArguments(
        output_dir=str(folder),
        use_cpu=True,
        deepspeed={"zero_optimization": job["zero"], **dict.fromkeys(automatic, "auto")},
        per_device_train_batch_size=ROWS[case] if case == "text" else CONVERSATIONS,
        max_steps=job["steps"],
        learning_rate=LR,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",  # the data is in random order already
        remove_unused_columns=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    model = hf.AutoModelForCausalLM.from_pretrained(path, dtype="float32", use_cache=False, **options)
    size = RANKS * arguments.per_device_train_batch_size

    class Metrics(hf.TrainerCallback):
        def on_log(self, _arguments: Any, state: Any, _control: Any, logs: dict[str, float], **_: Any) -> None:
            if state.is_world_process_zero and "loss" in logs:
                batch = rows[(state.global_step - 1) * size :][:size]
                tokens = sum(label != -100 for row in batch for label in row.get("shift_labels", row["labels"]))
                with (folder / "metrics.jsonl").open("a") as file:
                    print(json.dumps({"loss": logs["loss"], "tokens": tokens}), file=file)

    trainer = hf.Trainer(model, arguments, collator, rows, callbacks=[Metrics()])
    trainer.train()
    engine = trainer.model_wrapped
    if not isinstance(engine, deepspeed.DeepSpeedEngine) or engine.dp_world_size != RANKS:
        raise SystemExit(f"The Trainer did not run DeepSpeed on {RANKS} ranks.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--steps", type=int, default=5, help="at least 2")
    parser.add_argument("--trainer-rank", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.trainer_rank:
        trainer_rank(arguments.trainer_rank)
        return
    if arguments.steps < 2:
        parser.error("--steps must be at least 2: the first is not timed")
    for case in arguments.cases:
        with tempfile.TemporaryDirectory() as folder:
            ours, theirs = race(case, Path(folder), arguments.steps)
        measures = {
            "counted tokens/s": (ours.tokens_per_second, theirs.tokens_per_second),
            "counted tokens per CPU second": (ours.tokens_per_cpu_second, theirs.tokens_per_cpu_second),
            "peak memory, GiB": (ours.peak_bytes / 2**30, theirs.peak_bytes / 2**30),
            "seconds to the end of step 1": (ours.seconds_to_first_step, theirs.seconds_to_first_step),
        }
        rows = [[name, mine, peer, mine / peer] for name, (mine, peer) in measures.items()]
        print(markdown_table([f"{case}: {MODELS[case]}", "Trainyard", "Trainer", "ratio"], rows))
        if case == "text":
            apart = max(abs(mine - peer) for mine, peer in zip(ours.losses, theirs.losses, strict=True))
            print(f"The losses differ by {apart:.1e} at most.")
        print(flush=True)


if __name__ == "__main__":
    main()
