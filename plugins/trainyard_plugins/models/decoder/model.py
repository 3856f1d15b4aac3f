"""The built-in Llama-style decoder. Its dense parameters have the names that Llama's have in transformers."""

import torch
from torch import Tensor, nn

from trainyard.config.schema import Config
from trainyard.plan import Plan
from trainyard.plan.shape import OUTPUT, SCORE, Shape
from trainyard.plan.width import scales_of
from trainyard_plugins.base.batch import Batch, on_host, send, with_positions
from trainyard_plugins.base.blueprint import Blueprint, ModelBuilder, Output
from trainyard_plugins.base.boxes import Box, Overlaid, Placement, TensorSource
from trainyard_plugins.base.mesh import Mesh
from trainyard_plugins.base.sequences import own_tokens
from trainyard_plugins.models.attention import kernels_used
from trainyard_plugins.models.decoder.experts import ExpertLinear, MixtureOfExperts
from trainyard_plugins.models.decoder.layers import (
    Attention,
    Embedding,
    Head,
    Linear,
    Positions,
    RMSNorm,
    Score,
    SwiGLU,
    Weighted,
)
from trainyard_plugins.models.decoder.published import decoder_weights
from trainyard_plugins.models.decoder.stream import Stream
from trainyard_plugins.models.weights.grown import grown
from trainyard_plugins.models.weights.seeded import SeededWeights
from trainyard_plugins.objectives.criterion import Criterion

EMBEDDING = "model.embed_tokens.weight"


class Block(nn.Module):
    def __init__(self, shape: Shape, mesh: Mesh, stream: Stream, dropout: float) -> None:
        super().__init__()
        self.stream, self.dropout = stream, dropout
        self.input_layernorm = RMSNorm(shape.hidden, shape.norm_eps, stream.sharing)
        self.self_attn = Attention(shape, stream)
        self.post_attention_layernorm = RMSNorm(shape.hidden, shape.norm_eps, stream.sharing)
        self.mlp = MixtureOfExperts(shape, mesh, stream) if shape.experts else SwiGLU(shape, stream)

    def forward(self, x: Tensor, positions: Positions) -> tuple[Tensor, Tensor | None]:
        x = x + self.stream.dropout(self.self_attn(self.input_layernorm(x), positions), self.dropout, self.training)
        result = self.mlp(self.post_attention_layernorm(x))
        change, imbalance = result if isinstance(result, tuple) else (result, None)
        return x + self.stream.dropout(change, self.dropout, self.training), imbalance


class Decoder(nn.Module):
    """The blocks of one pipeline stage, with the embedding on the first and the output layer on the last."""

    def __init__(self, shape: Shape, mesh: Mesh, layers: range, config: Config, criterion: Criterion) -> None:
        super().__init__()
        self.shape, self.is_last = shape, mesh.is_last_stage
        self.aux_loss_weight = config.model.aux_loss_weight * config.has_effect("model.aux_loss_weight")
        self.criterion, self.context = criterion, mesh.context
        self.stream = stream = Stream(mesh.tensor, config.parallel.splits_stream)
        self.embed_tokens = Embedding(shape, stream) if mesh.is_first_stage else None
        dropout = config.model.dropout or 0.0
        self.layers = nn.ModuleDict({str(index): Block(shape, mesh, stream, dropout) for index in layers})
        if self.is_last:
            self.norm = RMSNorm(shape.hidden, shape.norm_eps, stream.sharing)
            self.lm_head = (Score if config.task.has_score_head else Head)(shape, mesh, self.criterion)
            if shape.tied and self.embed_tokens and not config.task.has_score_head:
                self.lm_head.weight = self.embed_tokens.weight

    def forward(self, batch: Batch, incoming: Tensor | None, loss_weight: float) -> Output:
        tokens = self.criterion.objective.inputs(batch)
        x = self.embed_tokens(own_tokens(tokens, self.context)) if self.embed_tokens else incoming
        positions = Positions.of(with_positions(batch, tokens), self.shape, self.context)
        imbalances, losses = [], []
        for block in self.layers.values():
            x, imbalance = block(x, positions)
            imbalances.append(imbalance)
        if self.shape.experts and self.training:
            # Weighted by each sequence's count, it is the same however the batch is cut.
            counts = send(self._row_counts(on_host(batch), len(tokens)), tokens.device)
            losses.append((torch.stack(imbalances) * counts).sum() * (self.aux_loss_weight / self.shape.layers))
        if self.is_last:
            losses.append(self.lm_head(self.stream.whole(self.norm(x)), batch, loss_weight))
        return Output(None if self.is_last else x, sum(losses[1:], losses[0]) if losses else None)

    def _row_counts(self, batch: Batch, rows: int) -> Tensor:
        alone = ({name: field[row : row + 1] for name, field in batch.items()} for row in range(rows))
        return torch.tensor(list(map(self.criterion.objective.count, alone)))


def _source(plan: Plan, full_shapes: dict[str, tuple[int, ...]]) -> TensorSource:
    model = plan.config.model
    seeded = SeededWeights(plan.config.train.seed, full_shapes, lambda name: scales_of(name, plan.config).start)
    if not (model.repository and model.pretrained):
        return seeded
    assert plan.shape is not None
    published = decoder_weights(model.repository, full_shapes, plan.shape.tied)
    new = {SCORE} if published.shape(SCORE) is None else set()
    stored = {name: shape for name, shape in full_shapes.items() if name not in new}
    return Overlaid(new, seeded, grown(published, stored, plan.least_vocab))


@ModelBuilder
def blueprint(plan: Plan, mesh: Mesh, criterion: Criterion) -> Blueprint:
    shape = plan.shape
    assert shape is not None
    layers = plan.layers_of_stage(mesh.pipe.rank) if mesh.pipe.size > 1 else range(shape.layers)
    network = Decoder(shape, mesh, layers, plan.config, criterion)
    is_tied = shape.tied and not plan.config.task.has_score_head
    head = SCORE if plan.config.task.has_score_head else EMBEDDING if is_tied else OUTPUT
    placements = {}
    for path, module in network.named_modules():
        if isinstance(module, Weighted):
            name = f"model.{path}.weight" if path != "lm_head" else head
            is_expert = isinstance(module, ExpertLinear)
            placements[module.weight] = Placement(
                name,
                module.full_shape,
                module.box,
                split_by_tp=module.box.shape[is_expert:] != module.full_shape[is_expert:],
                split_by_ep=is_expert and mesh.expert.size > 1,
                tied_across_stages=name == EMBEDDING and is_tied and mesh.pipe.size > 1,
            )
        if isinstance(module, Linear) and module.bias is not None:
            rows = Box(module.box.offset[:1], module.box.shape[:1])
            placements[module.bias] = Placement(
                f"model.{path}.bias", module.full_shape[:1], rows, split_by_tp=mesh.tensor.size > 1
            )
    source = _source(plan, {part.name: part.full_shape for part in placements.values()})
    return Blueprint(
        network,
        placements,
        source,
        blocks=list(network.layers.values()),
        same_path_on_all_ranks=True,
        blocks_run_whole=True,
        attends_only=True,
        attention_kernels=kernels_used,
    )
