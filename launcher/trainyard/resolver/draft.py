"""Values derived from the config and the facts. Each is computed when a rule or the Plan asks."""

import hashlib
import heapq
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from trainyard.config.keys import LEARNING
from trainyard.config.schema import KEYS, changed_config
from trainyard.config.validate import Validated
from trainyard.host.hub import tokenizer_name
from trainyard.plan import BatchSizes, Degrees, least_vocab
from trainyard.plan.course import Course, epoch_samples
from trainyard.plan.data import PreparedData
from trainyard.plan.families import context_length, model_shape
from trainyard.plan.shape import BYTES_VOCAB, Shape, decoder_shape
from trainyard.plan.survey import PACKED, ROUTES
from trainyard.resolver.facts import Facts

BYTES_PER_TOKEN = 4
_DEGREE_KEYS = ("parallel.dp", "parallel.cp", "parallel.tp", "parallel.pp", "parallel.ep")
_FOLDED_IN = ("batch.default_size", "train.epochs", "train.tokens")  # they only decide the global batch and the steps
_LEARNING_KEYS = [name for name, key in KEYS.items() if key.info.role is LEARNING and name not in _FOLDED_IN]
_NOT_OF_THE_SHAPE = ("model.dropout", "model.quantize", "model.freeze", "model.train_only")
_SHAPE_KEYS = [name for name in KEYS if name.startswith("model.") and name not in _NOT_OF_THE_SHAPE]


class Underivable(Exception):
    """A value rests on one that is invalid or unknown. A rule that meets this is skipped."""


def divisors(number: int) -> list[int]:
    low = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*low, *(number // d for d in low)})


def _digest(value: object) -> str:
    return "sha256:" + hashlib.sha256(repr(value).encode()).hexdigest()


class Draft:
    def __init__(self, validated: Validated, facts: Facts, micro_sizer: Callable[["Draft", int], int]) -> None:
        """`micro_sizer` derives the micro-batch from a rank's share of the global batch."""
        self.validated, self.config, self.facts, self.micro_sizer = validated, validated.config, facts, micro_sizer

    def with_facts(self, facts: Facts) -> "Draft":
        return Draft(self.validated, facts, self.micro_sizer)

    def require(self, *keys: str) -> None:
        if not self.validated.invalid.isdisjoint(keys):
            raise Underivable

    def was_set(self, name: str) -> bool:
        """Whether the user chose this key's value, rather than the schema or one of our presets."""
        return self.validated.settings.origin(name).by_user

    def is_open(self, name: str) -> bool:
        """Whether the key is still to be chosen."""
        return name not in self.validated.given and name not in self.validated.chosen

    def was_chosen(self, name: str) -> bool:
        return name in self.validated.chosen

    @property
    def prepared(self) -> PreparedData | None:
        return self.facts.data.prepared

    @cached_property
    def runs_here(self) -> bool:
        """Whether the facts about this machine are those of the machine that will train."""
        cluster = self.config.cluster
        stands_in = cluster.gpu is not None and (cluster.nodes > 1 or not self.facts.machine.gpus)
        return cluster.kind == "local" and (self.facts.launching or not stands_in)

    @property
    def needs_packages_here(self) -> bool:
        """Whether a package that this machine lacks would stop the run. Otherwise the run is only being planned."""
        return self.runs_here or self.facts.launching

    @cached_property
    def device(self) -> str:
        self.require("cluster.device", "cluster.gpu")
        cluster = self.config.cluster
        if cluster.device != "auto":
            return cluster.device
        return "cuda" if cluster.gpu or self.facts.machine.gpus else "cpu"

    @cached_property
    def procs_per_node(self) -> int:
        self.require("cluster.nodes", "cluster.procs_per_node")
        cluster, parallel = self.config.cluster, self.config.parallel
        if cluster.procs_per_node:
            return cluster.procs_per_node
        self.require(*_DEGREE_KEYS)
        if parallel.dp is None and self.device == "cuda" and self.runs_here and self.facts.machine.gpus:
            return len(self.facts.machine.gpus)
        reducing = parallel.dp * parallel.cp if parallel.dp else math.lcm(parallel.cp, parallel.ep)
        return math.ceil(reducing * parallel.tp * parallel.pp / cluster.nodes)

    @cached_property
    def world_size(self) -> int:
        return self.config.cluster.nodes * self.procs_per_node

    @cached_property
    def parallel(self) -> Degrees:
        self.require(*_DEGREE_KEYS)
        asked = self.config.parallel
        dp, left_over = divmod(self.world_size, asked.cp * asked.tp * asked.pp)
        if left_over or asked.dp not in (None, dp):
            raise Underivable
        group = self.config.sharding.group_size if self.config.has_effect("sharding.group_size") else None
        replicas = dp * asked.cp // group if group and dp * asked.cp % group == 0 else 1  # else a rule refuses it
        return Degrees(dp, asked.tp, asked.pp, asked.ep, asked.cp, replicas)

    @cached_property
    def global_size(self) -> int:
        self.require("batch.global_size", "batch.micro_size", "batch.accumulation", "batch.default_size")
        batch = self.config.batch
        if batch.global_size is None and batch.micro_size and batch.accumulation:
            return batch.micro_size * batch.accumulation * self.parallel.dp
        return batch.global_size or batch.default_size

    @cached_property
    def batch(self) -> BatchSizes:
        asked, per_rank = self.config.batch, self.global_size // self.parallel.dp
        if per_rank == 0:
            raise Underivable
        micro = asked.micro_size
        if micro is None:
            micro = per_rank // asked.accumulation if asked.accumulation else self.micro_sizer(self, per_rank)
        accumulation = asked.accumulation or per_rank // micro
        if micro * accumulation * self.parallel.dp != self.global_size:
            raise Underivable
        return BatchSizes(self.global_size, micro, accumulation)

    @property
    def samples(self) -> int | None:
        """Counts the sequences of an epoch, once the data is prepared."""
        if self.prepared and self.config.data.in_place:
            return epoch_samples([rows for rows, _ in self.prepared.sources], self.config.data.weights)
        if self.prepared:
            return self.prepared.samples
        return self.facts.own_data.samples if self.facts.own_data else None

    @property
    def expected_tokens(self) -> float:
        """Those of the training data: as measured, or else a guess from the size of its files."""
        if self.facts.data.lengths:
            return self.facts.data.lengths.tokens
        return self.facts.data.total_bytes / (1 if self.tokenizer == "bytes" else BYTES_PER_TOKEN)

    @cached_property
    def origin(self) -> Course:
        """The course that this run goes on with, whose later phases may still change."""
        run = self.facts.run
        course = Course.from_json(run.plan.get("course"))
        if self.config.data.has_prompts:
            course = replace(course, repeats=self.config.rollout.updates)
        if not run.branch:
            return course
        course, old_size = replace(course, first_step=run.saved_step), run.plan["batch"]["global_size"]
        return (
            course if old_size == self.global_size else course.with_new_batch(run.saved_step, run.next_batch, old_size)
        )

    @cached_property
    def steps(self) -> int:
        self.require("train.steps", "train.epochs", "train.tokens")
        train = self.config.train
        if train.tokens:
            return self.origin.steps_to_learn(train.tokens / self.config.data.seq_len, self.global_size)
        if train.epochs is None:
            return train.steps
        if self.samples:
            return self.origin.steps_to_learn(train.epochs * self.samples, self.global_size)
        # Until the data is prepared: a guess, and one that no rule on steps will refuse.
        guess = math.ceil(train.epochs * self.expected_tokens / (self.global_size * self.config.data.seq_len))
        return max(guess, self.config.schedule.warmup_steps or 1, train.profile_step or 1, self.facts.run.saved_step)

    @property
    def epochs(self) -> float:
        if not self.samples:
            raise Underivable
        return self.origin.learned_by(self.steps, self.global_size) / self.samples

    @property
    def tokens(self) -> int:
        """Counts those of all steps, with prompts and padding."""
        if not self.config.data.is_built_in or self.config.data.has_prompts:
            raise Underivable
        return self.origin.learned_by(self.steps, self.global_size) * self.config.data.seq_len

    @cached_property
    def warmup_steps(self) -> int:
        self.require("schedule.warmup_steps", "schedule.warmup_fraction")
        if self.config.schedule.warmup_steps is not None:
            return self.config.schedule.warmup_steps
        earlier = self.facts.run.learning.get("schedule.warmup_steps")  # a run that is extended keeps its own
        if isinstance(earlier, int):
            return earlier
        fraction = self.config.schedule.warmup_fraction
        if fraction is None:
            return self.steps // 20
        return math.ceil(round(fraction * self.steps, 6))  # in floats, 0.07 * 100 is above 7

    @cached_property
    def tokenizer(self) -> str:
        self.require("data.tokenizer", "model.path")
        return tokenizer_name(self.config)

    @cached_property
    def tokenizer_vocab(self) -> int:
        if self.facts.data.prepared:
            return self.facts.data.prepared.vocab
        if self.tokenizer == "bytes":
            return BYTES_VOCAB
        raise Underivable

    @cached_property
    def known_shape(self) -> Shape | None:
        """None for a model whose dimensions cannot be known here."""
        model = self.config.model
        if not self.validated.invalid.isdisjoint(_SHAPE_KEYS):
            return None
        if self.facts.model:
            vocab = least_vocab(self.config, self.facts.data.prepared)
            return model_shape(model, self.facts.model.config, vocab, self.facts.survey)
        if not model.is_built_in or model.hidden < model.heads:
            return None
        try:
            return decoder_shape(model, model.vocab or self.tokenizer_vocab)
        except Underivable:  # until the tokenizer is loaded, the model that it came with stands in
            stated = self.facts.tokenizer.config.get("vocab_size") if self.facts.tokenizer else None
            return decoder_shape(model, stated) if isinstance(stated, int) else None

    @property
    def shape(self) -> Shape:
        if self.known_shape is None:
            raise Underivable
        return self.known_shape

    @property
    def model_settings(self) -> dict[str, Any]:
        """The config of the model's text side: as transformers completes it or, failing that, as its file has it."""
        if self.facts.survey and self.facts.survey.settings:
            return self.facts.survey.settings
        return self.facts.model.config if self.facts.model else {}

    @property
    def context_length(self) -> int | None:
        """The longest sequence that the model is meant for, if that is known."""
        model = self.config.model
        if model.is_custom:
            return None
        if self.facts.model:
            return context_length(self.model_settings)
        return model.context if model.is_built_in else None

    @property
    def saved_dtype(self) -> str | None:
        """The format of the pretrained weights, as their config states it."""
        found = self.facts.model
        return (
            found.config.get("dtype") or found.config.get("torch_dtype")
            if found and self.config.model.pretrained
            else None
        )

    @property
    def route(self) -> str | None:
        """A run that resumes keeps a slower one, as the route decides its balancing loss and its dropout's draws."""
        if not (self.facts.survey and self.facts.survey.route and self.config.model.is_hugging_face):
            return None
        own = self.facts.run.plan.get("route") if self.facts.run.saved_step else None
        return max(self.facts.survey.route, own or PACKED, key=ROUTES.index)

    @property
    def quantizes_experts(self) -> bool:
        """Adapters go on with the weights that they have learned on."""
        parent = self.facts.init_from.plan
        if self.facts.run.saved_step:
            return self.facts.run.plan.get("quantizes_experts", False)
        return parent.get("quantizes_experts", False) if parent.get("config", {}).get("lora.rank") else True

    @cached_property
    def adapter_parameters(self) -> int:
        if not self.config.lora.rank:
            return 0
        if not (self.facts.survey and self.facts.survey.linear_layers):
            raise Underivable
        return self.facts.survey.lora_parameters(self.config.lora)

    @cached_property
    def stage_layers(self) -> list[int]:
        """Each block goes to the stage with the least work. The last starts with the output layer."""
        stages = self.parallel.pp
        if stages == 1:
            return [self.known_shape.layers] if self.known_shape else []
        if (shape := self.known_shape) is None:
            return []
        if stages > shape.layers:
            raise Underivable
        block = shape.attention_parameters + shape.experts_per_token * shape.mlp_parameters
        counts = [1] * stages
        # Among equals the later stage takes it: earlier ones hold more micro-batches in flight.
        loads = [(shape.embedding_parameters * (stage == stages - 1), -stage) for stage in range(stages)]
        heapq.heapify(loads)
        for _ in range(shape.layers - stages):
            load, negated = loads[0]
            counts[-negated] += 1
            heapq.heapreplace(loads, (load + block, negated))
        return counts

    @cached_property
    def wait_for_reduction(self) -> bool:
        return self.config.sharding.overlap and self.parallel.pp == 1

    @cached_property
    def learning(self) -> dict[str, Any]:
        """The values that decide what is learned, in the form that a Plan stores."""
        self.require(*_LEARNING_KEYS, *_FOLDED_IN)
        values = {name: self.config[name] for name in _LEARNING_KEYS if self.config.has_effect(name)}
        values |= {
            "train.steps": self.steps,
            "batch.global_size": self.global_size,
            "schedule.warmup_steps": self.warmup_steps,
            "data.tokenizer": self.tokenizer,
        }
        if self.config.model.revision and self.facts.model and self.facts.model.commit:  # a branch may move
            values["model.revision"] = self.facts.model.commit
            values["data.tokenizer"] = self.config.data.tokenizer or self.config.model.path
        if self.model_settings.get("output_router_logits") and not self.config.data.has_prompts:
            values["batch.micro_size"] = self.batch.micro_size  # its balancing loss is per micro-batch
        secret = self.validated.references.keys() - {"train.steps"}
        if "model.path" in secret:
            secret.add("data.tokenizer")
        for name in secret & values.keys():
            values[name] = _digest(values[name])
        values |= {name: _digest(found.pin) for name, found in self.facts.other_models.items() if found.pin}
        if self.facts.data.prepared:
            values["data.path"] = self.facts.data.prepared.digest
        return json.loads(json.dumps(values))


def with_values(draft: Draft, values: Mapping[str, Any]) -> Draft:
    """Returns a changed draft, at far less cost than composing again. The values must be valid."""
    return Draft(replace(draft.validated, config=changed_config(draft.config, values)), draft.facts, draft.micro_sizer)


def with_choices(draft: Draft, values: Mapping[str, Any], reason: str) -> Draft:
    """Gives these values to the keys that are still open, and records why."""
    taken = {name: value for name, value in values.items() if draft.is_open(name)}
    if not taken:
        return draft
    chosen = draft.validated.chosen | dict.fromkeys(taken, reason)
    validated = replace(draft.validated, config=changed_config(draft.config, taken), chosen=chosen)
    return Draft(validated, draft.facts, draft.micro_sizer)
