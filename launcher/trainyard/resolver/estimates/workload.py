"""What the estimates rest on, and the part of the model that one rank holds."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from trainyard.config.schema import Config
from trainyard.config.sections.layout import Sharding
from trainyard.config.sections.numerics import Precision
from trainyard.plan import BatchSizes, Degrees
from trainyard.plan.shape import Shape
from trainyard.plan.splitting import Cut, Splitting
from trainyard.plan.survey import DOWN, EAGER, NF4_BYTES, PACKED, UP, Survey
from trainyard.resolver.attention import attention_kernels, has_dropout
from trainyard.resolver.deepspeed.config import zero_settings
from trainyard.resolver.draft import Draft, Underivable
from trainyard.resolver.estimates.sampling import Sampling, other_models_bytes, sampling_of, teacher_shape
from trainyard.resolver.estimates.span import attended_span
from trainyard.resolver.estimates.tower import Tower, tower_of
from trainyard.resolver.trained import (
    muon_tensors,
    quantized_experts,
    quantized_parameters,
    trained_share,
    trained_tensors,
)

FP32 = 4
BYTES = {"fp32": FP32, "bf16": 2, "fp16": 2}
# An estimate is skipped if one of these is invalid, as it would be for another run than the user's.
_INPUTS = (
    "sharding.stage", "sharding.offload_optimizer", "sharding.offload_param", "precision.dtype", "precision.level",
    "precision.main_grad", "optimizer.kind", "data.seq_len", "train.recompute", "train.compile", "lora.rank",
    "lora.targets", "parallel.sequence", "sharding.group_size", "optimizer.state_dtype",
)  # fmt: skip


@dataclass(frozen=True)
class Share:
    """Parameters of one pipeline stage, on the tensor-parallel rank that gets the remainders."""

    stage: int
    layers: int
    is_first: bool
    is_last: bool
    dense: int
    experts: int  # those that ep shares out
    block: int
    head: int  # 0 before the last stage
    matrix: int  # the largest tensor of a block
    largest: int  # of the stage
    multiplied: float  # the weights of an average block that each token passes through

    @property
    def parameters(self) -> int:
        return self.dense + self.experts


@dataclass(frozen=True, kw_only=True)
class Workload:
    config: Config
    survey: Survey | None
    shape: Shape
    degrees: Degrees
    stage_layers: list[int]
    procs_per_node: int
    on_gpu: bool
    batch: BatchSizes
    seq_len: int
    stream_parts: int  # the tp ranks over which the residual stream is split
    span: float  # the keys that a query attends to, on average
    attention: str  # the kernel
    whole_logits: bool  # a task of the user's may ask for them, or the model's own code forms them
    splits_vocab: bool  # a Hugging Face model's embeddings stay whole under tp
    dropout: bool  # on the residual stream
    is_fused: bool  # norms, rotary positions, activations and adapters are ours, and not the model's own ops
    recompute: bool | str
    precision: Precision
    sharding: Sharding
    adapters: int  # LoRA parameters. With any, nothing else is trained
    quantized: int  # frozen weights of linear layers that are kept in 4 or 8 bits
    quantized_experts: int
    quantized_bytes: float  # of each of those
    trained_share: float  # of the parameters, under model.freeze and model.train_only
    cpu_has_bf16: bool = False
    moments: int  # fp32 values that the optimizer keeps for each weight
    muon_shapes: Counter[tuple[int, ...]]  # of the tensors that Muon takes
    zero: dict[str, Any]  # DeepSpeed's bucket sizes and thresholds
    sampling: Sampling | None = None  # if the ranks sample
    teacher: Shape | None = None
    tower: Tower | None = None  # if the data has images
    other_models_bytes: int = 0

    @classmethod
    def of(cls, draft: Draft, batch: BatchSizes | None = None) -> "Workload":
        """`batch` stands in for the draft's own, while that is being derived."""
        draft.require(*_INPUTS)
        config = draft.config
        return cls(
            config=config,
            survey=draft.facts.survey,
            cpu_has_bf16=draft.runs_here and draft.facts.machine.cpu_has_bf16,
            shape=draft.shape,
            degrees=draft.parallel,
            stage_layers=draft.stage_layers,
            procs_per_node=draft.procs_per_node,
            on_gpu=draft.device == "cuda",
            batch=batch or draft.batch,
            seq_len=config.row_tokens,
            stream_parts=draft.parallel.tp if config.parallel.splits_stream else 1,
            span=attended_span(draft),
            attention=EAGER if draft.route == EAGER else attention_kernels(draft)[-1],
            whole_logits=may_ask_for_logits(config) or (config.model.is_hugging_face and draft.route != PACKED),
            splits_vocab=draft.shape.family == "decoder",
            dropout=has_dropout(draft, "resid_pdrop", "hidden_dropout"),
            is_fused=not config.precision.autocasts,
            recompute=config.train.recompute,
            precision=config.precision,
            sharding=config.sharding,
            adapters=draft.adapter_parameters,
            quantized=quantized_parameters(config, draft.facts.survey),
            quantized_experts=quantized_experts(config, draft.facts.survey) if draft.quantizes_experts else 0,
            quantized_bytes=NF4_BYTES if config.model.quantize == "nf4" else 1 + FP32 / draft.shape.hidden,
            trained_share=trained_share(config, draft.shape, draft.facts.survey),
            moments=moment_count(draft),
            muon_shapes=_muon_shapes(draft),
            zero=zero_settings(draft),
            sampling=sampling_of(draft),
            teacher=teacher_shape(draft),
            tower=tower_of(draft),
            other_models_bytes=other_models_bytes(draft),
        )

    @property
    def tokens(self) -> int:
        """Counts those of one micro-batch that a context rank holds."""
        return self.batch.micro_size * -(-self.seq_len // self.degrees.cp)

    @property
    def with_completions(self) -> "Workload":
        """The passes that train: a batch of prompts becomes one of completions, each taken at its full length."""
        each, batch = self.config.rollout.samples if self.config.data.has_prompts else 1, self.batch
        if each == 1:
            return self
        return replace(self, batch=BatchSizes(batch.global_size * each, batch.micro_size, batch.accumulation * each))

    @property
    def weight_bytes(self) -> int:
        return BYTES[self.precision.weights]

    @property
    def gradient_bytes(self) -> int:
        return BYTES[self.precision.gradients]

    @property
    def activation_bytes(self) -> int:
        return BYTES[self.precision.dtype]

    @property
    def is_built_in(self) -> bool:
        return self.shape.family == "decoder"

    def split(self, width: int) -> int:
        return -(-width // self.degrees.tp)

    @property
    def splitting(self) -> Splitting | None:
        """What a Hugging Face family's plan splits, where that is known."""
        return self.survey.splitting if self.survey and not self.is_built_in else None

    def setting(self, name: str) -> int:
        """Returns a size from a Hugging Face model's config, or 0 if it has none such."""
        size = self.survey.settings.get(name) if self.survey and not self.is_built_in else 0
        return size if isinstance(size, int) else 0

    def own_heads(self, heads: int) -> int:
        """Some families' plans gather the heads, so that each rank attends with all."""
        return heads if self.splitting and not self.splitting.splits_heads else self.split(heads)

    @property
    def own_ffn(self) -> int:
        """The width inside this rank's MLP, or one of its experts."""
        return self.shape.ffn if self.splitting and not self.splitting.splits_mlp else self.split(self.shape.ffn)

    @property
    def vocab_rows(self) -> int:
        return self.split(self.shape.vocab) if self.splits_vocab else self.shape.vocab

    def shard(self, share: Share) -> int:
        """What ZeRO leaves to each rank. An expert has fewer copies to be spread over."""
        return -(-(share.dense + share.experts * self.degrees.ep) // self.degrees.sharding)

    def trained(self, share: Share) -> Share:
        """The part of a share that has gradients and optimizer state."""
        if not self.adapters:
            towers = self.shape.counted_frozen if share.is_first else 0
            return replace(share, dense=round((share.dense - towers) * self.trained_share))
        block, dense = self._own_adapters // self.shape.layers, self._own_adapters * share.layers // self.shape.layers
        return replace(share, dense=dense, experts=0, block=block, head=0, matrix=block, largest=block)

    @cached_property
    def _own_adapters(self) -> int:
        """Of an adapter's two matrices, tp splits the one that has its layer's cut dimension."""
        if self.degrees.tp == 1 or not (self.survey and self.splitting):
            return self.adapters
        tensors, elsewhere = self.survey.adapter_tensors(self.config.lora), 0
        for layer, dimension in self.splitting.cut_dimensions.items():
            if sizes := tensors.get(layer + (DOWN if dimension else UP)):
                elsewhere += self.config.lora.rank * (sizes[dimension] - self.split(sizes[dimension]))
        return self.adapters - elsewhere

    @cached_property
    def shares(self) -> list[Share]:
        """Lists the stages that can be the fullest or the slowest: the last, and the first of each build."""
        builds = [self._kinds(stage) or count for stage, count in enumerate(self.stage_layers)]
        stages = {self.degrees.pp - 1, *map(builds.index, builds)}
        return list(map(self.share, sorted(stages)))

    def _kinds(self, stage: int) -> list[int]:
        """Those of a Hugging Face model's blocks on a stage."""
        first = sum(self.stage_layers[:stage])
        return self.splitting.order[first : first + self.stage_layers[stage]] if self.splitting else []

    def share(self, stage: int) -> Share:
        shape, layers = self.shape, self.stage_layers[stage]
        is_first, is_last = stage == 0, stage == self.degrees.pp - 1
        if self.splitting and self.splitting.blocks and (shape.counted or self.degrees.tp * self.degrees.ep > 1):
            return self._surveyed_share(self.splitting, stage)
        multiplied = (shape.attention_parameters + shape.experts_per_token * shape.mlp_parameters) / self.degrees.tp
        if shape.counted:  # with no plan, it cannot be split
            block, head, matrix = shape.counted_block, shape.embedding_parameters, shape.counted_matrix
            return Share(0, layers, True, True, shape.counted, 0, block, head, matrix, max(matrix, head), multiplied)
        local_experts = -(-shape.experts // self.degrees.ep)
        matrix = shape.hidden * self.split(shape.ffn) * max(local_experts, 1)
        mlp = shape.mlp_matrices * matrix
        block = mlp + self.split(shape.attention_parameters) + shape.experts * shape.hidden + shape.block_vectors
        embedding = self.vocab_rows * shape.hidden
        embeddings = (is_first or is_last) if shape.tied else is_first + is_last
        experts = layers * mlp if self.degrees.ep > 1 else 0
        head, outer = (embedding, shape.outer_extra) if is_last else (0, 0)
        dense = layers * block - experts + embeddings * embedding + outer
        matrix = max(matrix, self.split(shape.heads * shape.head_dim) * shape.hidden)
        largest = max(matrix, embedding if embeddings else 0)
        return Share(stage, layers, is_first, is_last, dense, experts, block, head, matrix, largest, multiplied)

    def _surveyed_share(self, splitting: Splitting, stage: int) -> Share:
        """Adds up a Hugging Face model's blocks as its plan cuts them. What lies outside them stays whole."""
        shape, ep, layers = self.shape, self.degrees.ep, self.stage_layers[stage]
        is_first, is_last = stage == 0, stage == self.degrees.pp - 1
        dense, stacks, block, matrix = 0, 0, 0, 0
        for kind, count in Counter(self._kinds(stage)).items():
            cuts = splitting.blocks[kind].cuts
            own = {cut: self._own_elements(cut) for cut in cuts}
            dense += count * sum(own[cut] for cut in cuts if not cut.is_stack)
            stacks += count * sum(own[cut] for cut in cuts if cut.is_stack)
            block, matrix = max(block, sum(own[cut] for cut in cuts)), max(matrix, *own.values(), 0)
        multiplied = (dense + stacks * ep * shape.experts_per_token / max(splitting.experts, 1)) / layers
        outside = shape.parameters - sum(count * cut.elements for count, cuts in splitting.blocks for cut in cuts)
        table = shape.embedding_parameters
        if self.degrees.pp > 1:  # the last stage has the output layer and a norm, and the first has the rest
            before = outside - shape.hidden - (0 if shape.tied else table)
            outside = before * is_first + (table + shape.hidden) * is_last
        experts = stacks if ep > 1 else 0
        dense += outside + stacks - experts
        largest = max(matrix, table * (is_first or is_last))
        return Share(
            stage, layers, is_first, is_last, dense, experts, block, table * is_last, matrix, largest, multiplied
        )

    def _own_elements(self, cut: Cut) -> int:
        elements = cut.elements * self.split(cut.width) // cut.width if cut.width else cut.elements
        return elements // self.degrees.ep if cut.is_stack else elements


def _muon_shapes(draft: Draft) -> Counter[tuple[int, ...]]:
    config = draft.config
    if not config.optimizer.is_muon:
        return Counter()
    try:
        tensors = muon_tensors(config, trained_tensors(config, draft.shape, draft.facts.survey))
    except (re.error, OverflowError, RecursionError):  # the rule optimizer-groups reports the pattern
        raise Underivable from None
    return Counter(map(tuple, tensors.values()))


def moment_count(draft: Draft) -> int:
    """A plugin's optimizer is taken to keep two, as Adam does."""
    optimizer = draft.config.optimizer
    return {"lion": 1, "sgd": 1}.get(optimizer.kind, 2)


def may_ask_for_logits(config: Config) -> bool:
    return config.task.is_own or config.task.kind == "classification"
