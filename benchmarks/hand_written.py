"""The default model and text as one would train them with DeepSpeed alone: the peer of `training.py`.

torchrun --standalone --nproc-per-node 2 benchmarks/hand_written.py TEXT STEPS OUT
"""

import importlib
import json
import sys
import time
from pathlib import Path

import deepspeed
import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCAB, HIDDEN, HEADS, KV_HEADS, FFN, LAYERS, SEQUENCE, MICRO = 257, 128, 8, 4, 384, 4, 64, 24
WIDTH = HIDDEN // HEADS
ANGLES = torch.outer(torch.arange(SEQUENCE), 1e4 ** -(torch.arange(0, WIDTH, 2) / WIDTH)).repeat(1, 2)


def rotate(x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * ANGLES.cos() + torch.cat([-second, first], -1) * ANGLES.sin()


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(HIDDEN) for _ in range(2))
        self.qkv = nn.ModuleList(nn.Linear(HIDDEN, heads * WIDTH, False) for heads in (HEADS, KV_HEADS, KV_HEADS))
        self.out, self.down = nn.Linear(HIDDEN, HIDDEN, False), nn.Linear(FFN, HIDDEN, False)
        self.gate, self.up = nn.Linear(HIDDEN, FFN, False), nn.Linear(HIDDEN, FFN, False)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norms[0](x)
        q, k, v = (layer(normed).unflatten(-1, (-1, WIDTH)).transpose(1, 2) for layer in self.qkv)
        mixed = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def main(text: str, steps: str, out: str) -> None:
    vars(importlib.import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None  # spares it a minute's build
    blocks = (Block() for _ in range(LAYERS))
    model = nn.Sequential(nn.Embedding(VOCAB, HIDDEN), *blocks, nn.RMSNorm(HIDDEN), nn.Linear(HIDDEN, VOCAB, False))
    zero = {"stage": 2, "reduce_bucket_size": 1_000_000}
    config = {"train_micro_batch_size_per_gpu": MICRO, "gradient_clipping": 1.0, "zero_optimization": zero}
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    rows = torch.tensor(list(Path(text).read_bytes())).unfold(0, SEQUENCE + 1, SEQUENCE)
    records = []
    for _ in range(int(steps)):
        started, batch = time.perf_counter(), rows[torch.randint(len(rows), (MICRO,))]
        loss = F.cross_entropy(engine(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        engine.backward(loss)
        engine.step()
        records.append(json.dumps({"loss": loss.item(), "step_seconds": time.perf_counter() - started}))
    engine.save_checkpoint(out)
    if engine.global_rank == 0:
        Path(out, "metrics.jsonl").write_text("\n".join(records) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
