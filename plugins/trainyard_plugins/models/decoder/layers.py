"""The decoder's layers. Each is born split: it declares its own box of the whole weight, on the meta device."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainyard.plan.shape import Shape
from trainyard_plugins.base.batch import Batch
from trainyard_plugins.base.boxes import Box, share
from trainyard_plugins.base.collectives import spread
from trainyard_plugins.base.mesh import ALONE, Axis, Mesh
from trainyard_plugins.base.sequences import own_tokens
from trainyard_plugins.models.attention import Documents, attend
from trainyard_plugins.models.decoder.stream import Stream
from trainyard_plugins.models.fused.gate import gated
from trainyard_plugins.models.fused.norm import rms_norm
from trainyard_plugins.models.fused.rotary import rotate
from trainyard_plugins.models.linear import product
from trainyard_plugins.objectives.criterion import Criterion
from trainyard_plugins.objectives.predictions import HiddenStates, ModelOutput
from trainyard_plugins.objectives.softmax import Vocabulary
from trainyard_plugins.objectives.split import joined


class Weighted(nn.Module):
    """A module with one weight, of which `splits` says which axis divides which dimension."""

    def __init__(self, full_shape: tuple[int, ...], splits: dict[int, Axis] | None = None) -> None:
        super().__init__()
        self.full_shape, self.box = full_shape, Box.whole(full_shape)
        for dim, axis in (splits or {}).items():
            self.box = self.box.narrow(dim, share(full_shape[dim], axis.size, axis.rank))
        self.weight = nn.Parameter(torch.empty(self.box.shape, device="meta"))


class Linear(Weighted):
    def __init__(self, full_shape: tuple[int, int], splits: dict[int, Axis] | None = None, bias: bool = False) -> None:
        super().__init__(full_shape, splits)
        self.bias = nn.Parameter(torch.empty(self.box.shape[0], device="meta")) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return product(self, x, self.bias)


def column_parallel(inputs: int, outputs: int, tp: Axis, bias: bool = False) -> Linear:
    return Linear((outputs, inputs), {0: tp}, bias)


def row_parallel(inputs: int, outputs: int, tp: Axis) -> Linear:
    return Linear((outputs, inputs), {1: tp})


class RMSNorm(Weighted):
    def __init__(self, width: int, eps: float, sharing: Axis) -> None:
        """The ranks of `sharing` apply the same gains to different tokens or heads."""
        super().__init__((width,))
        self.eps, self.sharing = eps, sharing

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, spread(self.weight, self.sharing), self.eps)


class VocabularyParallel(Weighted):
    """Ranks hold unequal numbers of rows where tp does not divide the vocabulary: there is no padding."""

    def __init__(self, shape: Shape, tp: Axis) -> None:
        super().__init__((shape.vocab, shape.hidden), {0: tp})
        self.vocabulary = Vocabulary(shape.vocab, self.box.offset[0], tp)


class Embedding(VocabularyParallel):
    def __init__(self, shape: Shape, stream: Stream) -> None:
        super().__init__(shape, stream.tp)
        self.stream = stream

    def forward(self, tokens: Tensor) -> Tensor:
        if self.vocabulary.axis.size == 1:
            return F.embedding(tokens, self.weight)
        rows = tokens - self.vocabulary.first
        mine = rows.clamp(0, self.box.shape[0] - 1)
        return self.stream.from_split_layers(F.embedding(mine, self.weight) * (mine == rows).unsqueeze(-1))


class Head(VocabularyParallel):
    def __init__(self, shape: Shape, mesh: Mesh, criterion: Criterion) -> None:
        super().__init__(shape, mesh.tensor)
        self.criterion, self.context = criterion, mesh.context

    def forward(self, hidden: Tensor, batch: Batch, loss_weight: float) -> Tensor:
        """Takes the loss inside the layer, where ZeRO stage 3 has gathered its weight."""
        prediction = joined(HiddenStates(hidden, self.weight, self.vocabulary), self.context)
        return self.criterion(prediction, batch, loss_weight)


class Score(Weighted):
    """An output layer of one score for each token, which is whole on each tp rank."""

    def __init__(self, shape: Shape, mesh: Mesh, criterion: Criterion) -> None:
        super().__init__((1, shape.hidden))
        self.criterion, self.context = criterion, mesh.context

    def forward(self, hidden: Tensor, batch: Batch, loss_weight: float) -> Tensor:
        prediction = joined(ModelOutput(F.linear(hidden, self.weight)), self.context)
        return self.criterion(prediction, batch, loss_weight)


class Positions(NamedTuple):
    cos: Tensor
    sin: Tensor
    documents: Documents

    @classmethod
    def of(cls, batch: Batch, shape: Shape, context: Axis = ALONE) -> "Positions":
        """Positions start again at 0 with each document, and no token attends past that."""
        position_ids = own_tokens(batch["position_ids"], context)
        angles = position_ids[:, :, None, None] * rotary_frequencies(shape, position_ids.device)
        cos, sin = angles.cos(), angles.sin()
        return cls(torch.cat([cos, cos], dim=-1), torch.cat([sin, sin], dim=-1), Documents.of(batch, context))

    def rotate(self, x: Tensor) -> Tensor:
        return rotate(x, self.cos, self.sin)


def rotary_frequencies(shape: Shape, device: torch.device) -> Tensor:
    frequencies = 1 / shape.rope_theta ** (torch.arange(0, shape.head_dim, 2, device=device) / shape.head_dim)
    slowed = frequencies / shape.rope_factor
    if shape.rope_original_context is None:
        return slowed
    turns = frequencies * (shape.rope_original_context / (2 * math.pi))
    kept = ((turns - shape.rope_low_turns) / (shape.rope_high_turns - shape.rope_low_turns)).clamp(0, 1)
    return slowed.lerp(frequencies, kept)


class Attention(nn.Module):
    def __init__(self, shape: Shape, stream: Stream) -> None:
        super().__init__()
        self.stream, self.head_dim, tp = stream, shape.head_dim, stream.tp
        self.q_proj, self.k_proj, self.v_proj = (
            column_parallel(shape.hidden, heads * shape.head_dim, tp, shape.qkv_biases)
            for heads in (shape.heads, shape.kv_heads, shape.kv_heads)
        )
        self.q_norm = RMSNorm(shape.head_dim, shape.norm_eps, tp) if shape.head_norms else None
        self.k_norm = RMSNorm(shape.head_dim, shape.norm_eps, tp) if shape.head_norms else None
        self.o_proj = row_parallel(shape.heads * shape.head_dim, shape.hidden, tp)

    def forward(self, x: Tensor, positions: Positions) -> Tensor:
        x = self.stream.to_split_layers(x)
        q, k, v = (project(x).unflatten(-1, (-1, self.head_dim)) for project in (self.q_proj, self.k_proj, self.v_proj))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        mixed = attend(positions.rotate(q), positions.rotate(k), v, positions.documents)
        return self.stream.from_split_layers(self.o_proj(mixed.flatten(2)))


class SwiGLU(nn.Module):
    def __init__(self, shape: Shape, stream: Stream) -> None:
        super().__init__()
        self.stream = stream
        self.gate_proj = column_parallel(shape.hidden, shape.ffn, stream.tp)
        self.up_proj = column_parallel(shape.hidden, shape.ffn, stream.tp)
        self.down_proj = row_parallel(shape.ffn, shape.hidden, stream.tp)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stream.to_split_layers(x)
        return self.stream.from_split_layers(self.down_proj(gated(self.gate_proj(x), self.up_proj(x))))
