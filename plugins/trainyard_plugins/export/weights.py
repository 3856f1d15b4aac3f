"""A run's whole tensors, one at a time, under the names that they have in transformers."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from trainyard.errors import Refused
from trainyard.plan import Plan
from trainyard.plan.survey import DOWN, UP
from trainyard.plan.trainable import frozen_names, has_frozen_weights
from trainyard.runs.checkpoints import OPTIMIZER_PREFIX
from trainyard.runs.starts import starting_layers
from trainyard_plugins.base.blueprint import persistent_buffers
from trainyard_plugins.base.boxes import Box, TensorSource
from trainyard_plugins.base.mesh import Mesh
from trainyard_plugins.checkpoints.reader import BUFFER, Checkpoint
from trainyard_plugins.checkpoints.resume import open_named
from trainyard_plugins.checkpoints.sources import LayeredWeights
from trainyard_plugins.export.averages import mean_of
from trainyard_plugins.models.build import build_blueprint
from trainyard_plugins.models.converters.lora import adapted_layers, alpha, expert_adapters, layer_widths, trained_whole
from trainyard_plugins.models.hf.anatomy import tied_names
from trainyard_plugins.models.hf.parallel.experts import expert_stacks
from trainyard_plugins.models.hf.starting_weights import starting_weights

Shapes = dict[str, tuple[int, ...]]


def _model_shapes(checkpoint: Checkpoint) -> Shapes:
    return {name: shape for name, shape in checkpoint.shapes.items() if not name.startswith(OPTIMIZER_PREFIX)}


class RunWeights:
    """`model` is the skeleton, without adapters, of what is exported."""

    def __init__(self, plan: Plan, checkpoint: Checkpoint, model: Any) -> None:
        self.plan, self.model, self.checkpoints = plan, model, [checkpoint]
        self.lora, self.buffers = plan.config.lora, persistent_buffers(model)
        self.adapted = adapted_layers(model, self.lora) if self.lora.rank else {}
        self.whole = trained_whole(model, self.lora) if self.lora.rank else {}
        self.stacks = expert_adapters(model, self.lora) if self.lora.rank else {}
        self.quantized = _roundings(model, self.whole, plan) if plan.config.model.quantize != "none" else {}
        if has_frozen_weights(plan.config):  # which these may hold
            self.checkpoints += map(open_named, starting_layers(plan.config.train.init_from, plan.config.run.dir))
        self.stored = LayeredWeights(self.checkpoints, self)
        self._match(checkpoint)

    @cached_property
    def _start(self) -> TensorSource:
        if self.plan.config.model.is_built_in:
            return build_blueprint(self.plan, Mesh()).source
        return starting_weights(self.model, self.plan)

    def read(self, name: str, box: Box) -> Tensor:
        """Reads what no checkpoint holds. Only then are the original weights needed."""
        return self._start.read(name, box)

    @property
    def base_is_published(self) -> bool:
        """Whether the frozen weights are those at model.path."""
        trained = {name for checkpoint in self.checkpoints for name in checkpoint.shapes}
        frozen = dict(self.model.named_parameters()).keys() - self.whole.keys()
        return self.plan.config.model.pretrained and trained.isdisjoint(frozen)

    def _match(self, checkpoint: Checkpoint) -> None:
        """Every trained parameter is there with its shape, and nothing is left over."""
        expected = self._adapter_shapes()
        for name, parameter in self.model.named_parameters():
            if name in self.whole or (parameter.requires_grad and not self.adapted):
                expected |= self._parts(name, tuple(parameter.shape))
        for name in frozen_names(self.plan.config, expected, tied_names(self.model)):
            expected.pop(name, None)
        # An earlier release trained the towers too.
        frozen = {name for name, parameter in self.model.named_parameters() if not parameter.requires_grad}
        passed_over = frozen | self.buffers.keys()
        found = {name: shape for name, shape in _model_shapes(checkpoint).items() if name not in passed_over}
        for name in sorted(expected.keys() | found.keys()):
            if expected.get(name) != found.get(name):
                there, here = (list(shapes[name]) if name in shapes else "absent" for shapes in (found, expected))
                raise Refused(
                    f"{checkpoint.path} is not of the run's model: {name} is {there} in it, and {here} in the "
                    "model. If the files at model.path have changed, put back those that the run had."
                )

    def _parts(self, name: str, shape: tuple[int, ...]) -> Shapes:
        """The checkpoint's tensors that make up a parameter. The built-in decoder has its own names for experts."""
        block, _, leaf = name.partition(".mlp.") if self.plan.config.model.is_built_in else (name, "", "")
        if leaf == "experts.gate_up_proj":
            half = (shape[0], shape[1] // 2, shape[2])
            return {f"{block}.mlp.gate_proj.weight": half, f"{block}.mlp.up_proj.weight": half}
        ours = {"experts.down_proj": "down_proj", "gate.weight": "router"}.get(leaf)
        return {f"{block}.mlp.{ours}.weight" if ours else name: shape}

    def _adapter_shapes(self) -> Shapes:
        shapes: Shapes = {}
        for name, layer in self.adapted.items():
            inputs, outputs = layer_widths(layer)
            shapes |= {name + DOWN: (self.lora.rank, inputs), name + UP: (outputs, self.lora.rank)}
        for name, wrapper in self.stacks.items():
            for end, matrices in ((DOWN, wrapper.lora_A), (UP, wrapper.lora_B)):
                shapes[name + end] = tuple(matrices.default.weight.shape)
        return shapes

    def adapters(self) -> Iterator[tuple[str, str, Tensor]]:
        """Yields the layer, the end of the matrix's name, and its values."""
        shapes = self._adapter_shapes()
        for layer in (*self.adapted, *self.stacks):
            for end in (DOWN, UP):
                yield layer, end, self.stored.read(layer + end, Box.whole(shapes[layer + end]))

    def merged(self, others: Sequence["RunWeights"] = ()) -> Iterator[dict[str, Tensor]]:
        """Yields a block at a time, as the family's files may join or split a block's parameters.

        `others` are averaged in after merging: the mean of adapters' products is not the product of their means.
        """
        for _, block in groupby(self.model.named_parameters(), key=lambda pair: _block_of(pair[0])):
            yield {name: mean_of(run.read_whole(name) for run in (self, *others)) for name, _ in block}

    def read_whole(self, name: str) -> Tensor:
        return self._parameter(name, tuple(self.model.get_parameter(name).shape))

    def saved_buffers(self) -> dict[str, Tensor]:
        return {name: self.checkpoints[0].read_whole(BUFFER, name) for name in self.buffers}

    def _parameter(self, name: str, shape: tuple[int, ...]) -> Tensor:
        parts = [self.stored.read(part, Box.whole(size)) for part, size in self._parts(name, shape).items()]
        values = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        if values.isnan().any():
            raise Refused(f"{name} is not a number in {self.checkpoints[0].path}. Export an earlier checkpoint.")
        path, _, leaf = name.rpartition(".")
        if name in self.quantized:  # the adapters have learned on top of the rounding
            values = self.quantized[name](values)
        for layer, wrapper in self.stacks.items():
            if (layer.replace(".base_layer", ""), wrapper.parameter_name) == (path, leaf):
                return values.float() + self._change_of_stack(layer, wrapper)
        if leaf != "weight" or path not in self.adapted:
            return values
        up, down = (
            self.stored.read(path + end, Box.whole(self.checkpoints[0].shapes[path + end])) for end in (UP, DOWN)
        )
        change = (up @ down).mul_(alpha(self.lora) / self.lora.rank)
        return values.float() + (change.T if isinstance(self.adapted[path], Conv1D) else change)

    def _change_of_stack(self, layer: str, wrapper: Any) -> Tensor:
        """PEFT alone knows how the experts lie in an adapter's matrices."""
        wrapper = copy.deepcopy(wrapper)
        wrapper.get_param = lambda: torch.empty(0)  # whose device and format the change gets
        for end, matrices in ((DOWN, wrapper.lora_A), (UP, wrapper.lora_B)):
            values = self.stored.read(layer + end, Box.whole(matrices.default.weight.shape))
            matrices.default.weight = torch.nn.Parameter(values, requires_grad=False)
        return wrapper.get_delta_weight("default")


def _roundings(model: Any, whole: Collection[str], plan: Plan) -> dict[str, Callable[[Tensor], Tensor]]:
    """Returns for each parameter in 4 or 8 bits the function that rounds it."""
    from trainyard_plugins.models.converters.quantized import linear_layers, rounded, rounded_stack  # an extra

    kind = plan.config.model.quantize
    found = {f"{name}.weight": partial(rounded, layer, kind) for name, layer in linear_layers(model).items()}
    if plan.quantizes_experts:
        found |= {name: partial(rounded_stack, *place, kind) for name, place in expert_stacks(model).items()}
    return {name: rounding for name, rounding in found.items() if name not in whole}


def _block_of(name: str) -> str:
    parts = name.split(".")
    return ".".join(parts[: next((index + 1 for index, part in enumerate(parts) if part.isdigit()), len(parts))])
