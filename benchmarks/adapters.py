"""LoRA and QLoRA of SmolLM2 on packed chats, on one device: Trainyard against TRL's SFTTrainer.

    python -m benchmarks.adapters [--device cuda] [--precision fp32] [--cases lora]

Each contender is a process of its own. It makes two passes over the same conversations, and the second is timed.
All learn the answers alone, adapt every linear layer at rank 16, clip, and recompute nothing. Rows are packed to
2,048 tokens. TRL also runs with shorter rows and with padding, and its fastest setting is the peer.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.layout import PLAIN
from benchmarks.preference import write_records
from benchmarks.race import markdown_table
from trainyard_plugins.base.host_memory import reuse_pages

OURS, SEQ_LEN, RANK, LR = "Trainyard", 2048, 16, 1e-4
ROWS = {"cpu": 1, "cuda": 8}  # in a step
CONVERSATIONS = {"cpu": 48, "cuda": 4000}
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "TRL, packed": {"loss_type": "nll"},
    "TRL, packed, chunked loss": {"loss_type": "chunked_nll"},
    "TRL, packed in rows of 512": {"max_length": 512},  # without flash attention, a long row costs its square
    "TRL, padded by length": {"packing": False, "train_sampling_strategy": "group_by_length"},
    "TRL, Liger": {"use_liger_kernel": True},
}


def ours(asked: argparse.Namespace, chats: Path) -> float:
    import torch.distributed as dist

    from trainyard.launch.start import check_and_prepare
    from trainyard.resolver.checker import Checker
    from trainyard_plugins.training.trainer import Trainer

    words = [*PLAIN, "model=hf", f"model.path={asked.model}", f"lora.rank={RANK}", f"optimizer.lr={LR}"]
    words += ["data=chat", f"data.path={chats}", f"data.seq_len={SEQ_LEN}", f"data.cache_dir={chats.parent}"]
    words += [f"batch.global_size={ROWS[asked.device]}", "batch.accumulation=1", "train.epochs=2"]
    words += [f"cluster.device={asked.device}", "cluster.procs_per_node=1", f"precision={asked.precision}"]
    report = check_and_prepare(Checker(launching=True), words + ["model.quantize=nf4"] * (asked.cases == ["qlora"]))
    assert report.plan, report.findings
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "DS_ACCELERATOR": asked.device}
    backend = "nccl" if asked.device == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{chats.parent}/store", rank=0, world_size=1)
    trainer = Trainer(report.plan)
    seconds = [trainer.step()["step_seconds"] for _ in range(report.plan.steps)]
    return sum(seconds[len(seconds) // 2 :])


def trl(asked: argparse.Namespace, chats: Path) -> float:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    dtype = torch.bfloat16 if asked.precision == "bf16" else torch.float32
    options: dict[str, Any] = {"dtype": dtype, "device_map": asked.device}
    if asked.device == "cuda" and find_spec("flash_attn"):
        options["attn_implementation"] = "flash_attention_2"
    if asked.cases == ["qlora"]:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    settings = {"packing": True, "max_length": SEQ_LEN} | TRL_SETTINGS[asked.contender]
    config = SFTConfig(
        str(chats.parent / "trl"),
        per_device_train_batch_size=ROWS[asked.device]
        * (SEQ_LEN // settings["max_length"] if settings["packing"] else 8),
        num_train_epochs=2,
        learning_rate=LR,
        gradient_checkpointing=False,
        bf16=asked.precision == "bf16",
        use_cpu=asked.device == "cpu",
        optim="adamw_torch_fused",
        save_strategy="no",
        report_to="none",
        **settings,
    )
    ends = []

    class Clock(TrainerCallback):
        def on_epoch_end(self, *_: object, **__: object) -> None:
            if asked.device == "cuda":
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    SFTTrainer(
        AutoModelForCausalLM.from_pretrained(asked.model, **options),
        args=config,
        train_dataset=Dataset.from_list([json.loads(line) for line in chats.read_text().splitlines()]),
        peft_config=LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Clock()],
    ).train()
    return ends[1] - ends[0]


def run_contender(asked: argparse.Namespace) -> None:
    reuse_pages()  # as Trainyard's agent does. On the CPU, TRL gains a third by it too
    with tempfile.TemporaryDirectory() as folder:
        write_records(chats := Path(folder, "chats.jsonl"), CONVERSATIONS[asked.device], ["completion"])
        seconds = (ours if asked.contender == OURS else trl)(asked, chats)
    import torch

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    print("\n" + json.dumps([seconds, torch.cuda.max_memory_allocated() if asked.device == "cuda" else peak]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--precision", default="bf16", choices=["bf16", "fp32"], help="fp32 for a CPU without bf16")
    parser.add_argument("--cases", nargs="+", choices=["lora", "qlora"], default=["lora", "qlora"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--contender", choices=[OURS, *TRL_SETTINGS], help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if asked.contender:
        run_contender(asked)
        return
    has_liger = asked.device == "cuda" and find_spec("liger_kernel")
    names = [
        OURS,
        *(name for name, settings in TRL_SETTINGS.items() if has_liger or "use_liger_kernel" not in settings),
    ]
    rows = []
    for case in asked.cases:
        found = {}
        for name in names:
            command = [sys.executable, "-m", "benchmarks.adapters", *sys.argv[1:], "--cases", case, "--contender", name]
            found[name] = json.loads(
                subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1]
            )
        for name, (seconds, peak) in found.items():
            rows.append([case, name, CONVERSATIONS[asked.device] / seconds, seconds / found[OURS][0], peak / 2**30])
    print(markdown_table(["", "", "conversations/s", "Trainyard's gain", "peak GiB"], rows))


if __name__ == "__main__":
    main()
