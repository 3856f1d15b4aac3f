"""Fine-tuning on images on one CPU rank: Trainyard against TRL's SFTTrainer.

    python -m benchmarks.images [--chats 12] [--model HuggingFaceTB/SmolVLM-256M-Instruct]

Each contender is a process of its own with one thread, and makes one pass over the same chats: fp32, AdamW, the text
side trained whole, the tower and the projector frozen, no recomputation. A chat has no, one or two JPEG files of mixed
sizes and shapes, which the processor cuts into 3 or 5 tiles each. The clock runs over all steps, with decoding. TRL
pads each batch of four chats to the longest. Trainyard packs about as many into a step.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.apart import cpu_trainer, hand_in, results_of, speeds, timed, trl_settings
from benchmarks.preference import write_records
from benchmarks.race import markdown_table
from trainyard_plugins.base.host_memory import reuse_pages

CHATS_IN_A_BATCH, SEQ_LEN, EDGE, LR = 4, 2048, 1024, 1e-5
CONTENDERS = ("Trainyard", "TRL")
COUNTS, SIZES = (1, 0, 2, 1), ((1280, 480), (640, 480), (300, 900), (1600, 720), (800, 800))


def write_chats(path: Path, count: int) -> None:
    write_records(path, count, ["completion"])
    records, random = [json.loads(line) for line in path.read_text().splitlines()], np.random.RandomState(0)
    for number, record in enumerate(records):
        record["images"] = [f"{path.parent}/{number}-{place}.jpg" for place in range(COUNTS[number % len(COUNTS)])]
        for name in record["images"]:
            size = SIZES[random.randint(len(SIZES))]
            Image.fromarray(random.randint(0, 256, (24, 24, 3), np.uint8)).resize(size).save(name)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def ours(model: str, chats: Path) -> Callable[[], object]:
    words = f"model=hf data=chat data.seq_len={SEQ_LEN} data.max_pixels={EDGE**2} batch.global_size=1".split()
    trainer = cpu_trainer(
        [*words, f"model.path={model}", f"data.path={chats}", f"optimizer.lr={LR}", "train.epochs=1"], chats.parent
    )
    return lambda: [trainer.step() for _ in range(trainer.plan.steps)]


def trl(model: str, chats: Path) -> Callable[[], object]:
    from datasets import Dataset, List
    from datasets import Image as StoredImage
    from transformers import AutoProcessor
    from trl import SFTConfig, SFTTrainer

    config = SFTConfig(per_device_train_batch_size=CHATS_IN_A_BATCH, max_length=None, **trl_settings(chats.parent, LR))
    dataset = Dataset.from_list([json.loads(line) for line in chats.read_text().splitlines()])
    processor = AutoProcessor.from_pretrained(model, size={"longest_edge": EDGE})
    trainer = SFTTrainer(
        model, config, train_dataset=dataset.cast_column("images", List(StoredImage())), processing_class=processor
    )
    for name, parameter in trainer.model.named_parameters():
        parameter.requires_grad_("vision_model" not in name and "connector" not in name)
    return trainer.train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chats", type=int, default=12)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--contender", choices=CONTENDERS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contender:
        reuse_pages()  # as Trainyard's agent does. TRL gets it too
        with tempfile.TemporaryDirectory() as folder:
            write_chats(chats := Path(folder, "chats.jsonl"), arguments.chats)
            timed((ours if arguments.contender == "Trainyard" else trl)(arguments.model, chats))
        hand_in()
    else:
        print(markdown_table(*speeds(results_of("benchmarks.images", CONTENDERS), arguments.chats, "chats")))


if __name__ == "__main__":
    main()
