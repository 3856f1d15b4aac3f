"""What transformers says of a model's config. The launcher reads it, and another process finds it out."""

import math
from dataclasses import dataclass, field
from typing import Any

from trainyard.config.sections.model import Lora
from trainyard.plan.shape import Shape, names_layer
from trainyard.plan.splitting import Splitting
from trainyard.plan.trainable import lies_in, whole_modules

# The routes by which a packed batch goes through a model of transformers, fastest first.
PACKED = "packed"  # our attention function, and logits in chunks
WHOLE_LOGITS = "whole-logits"  # our attention function, and the model's own logits
PADDED = "padded"  # each document has a row of its own
UNPADDED = "unpadded"  # only documents of one length share a pass
EAGER = "eager"  # the same, with transformers' plainest attention
ROUTES = (PACKED, WHOLE_LOGITS, PADDED, UNPADDED, EAGER)
PACKED_ROUTES = (PACKED, WHOLE_LOGITS)
DOWN, UP = ".lora_A.weight", ".lora_B.weight"  # an adapter's matrices, after its layer's name
NF4_BYTES = 1 / 2 + 1 / 64 + 4 / (64 * 256)  # a weight, the scale of each 64, and the scale of each 256 scales


# In the config that a run builds its model from: model.train_vision, if the model is to have its tower.
TRAINED_VISION = "trainyard_trained_vision"


@dataclass(frozen=True, kw_only=True)
class ImageSurvey:
    """What a miniature shows of a model's way with images."""

    problem: str | None = None
    same_path: bool = True  # its modules are called in one order, whatever the images
    miniature: dict[str, Any] | None = None  # a config that takes the model's own tokens and images


@dataclass(frozen=True, kw_only=True)
class Survey:
    problem: str | None = None  # why it cannot train as a language model
    weights_problem: str | None = None  # why the files in its folder do not make up the model
    untried: str | None = None  # why it is not known whether it can
    route: str | None = None  # the fastest that was exact on a miniature
    nests_backward: bool = False  # its layers call backward themselves, as reversible ones do
    shape: Shape | None = None
    trained: dict[str, list[int]] = field(default_factory=dict)  # the shapes of parameters, by name
    untrained: dict[str, list[int]] = field(default_factory=dict)  # of frozen parameters, and of saved buffers
    linear_layers: dict[str, list[int]] = field(default_factory=dict)  # that LoRA can adapt: inputs and outputs
    settings: dict[str, Any] = field(default_factory=dict)  # of the text side, with transformers' defaults
    miniature: dict[str, Any] | None = None  # the config of a small model of this build and vocabulary
    splitting: Splitting | None = None  # what tp and ep can do with it. None: not tried
    splits_sequence: bool | None = None  # whether cp can: tokens meet in attention alone. None: not tried
    has_classifier: bool | None = None  # whether task=reward can take it. None: not tried
    holds_classifier: bool = False  # its files have a score layer, and may lack the output layer
    aliases: dict[str, str] = field(default_factory=dict)  # for each further name of a tied parameter, its first
    embeddings: list[str] = field(default_factory=list)  # the names of the embedding and the output layer
    # The adapters of stacked experts, under PEFT's names: experts, inputs and outputs.
    stacked_layers: dict[str, list[int]] = field(default_factory=dict)
    expert_stacks: dict[str, int] = field(default_factory=dict)  # that can be kept in 4 bits, with their sizes
    vision: dict[str, list[str]] = field(default_factory=dict)  # the modules of the projector, and of the tower
    tower: dict[str, int] = field(default_factory=dict)  # its sizes, for the estimates
    carries_state: bool = False  # some layers do, along the sequence
    # What an average block keeps for backward in fp32 and in bf16: bytes for each token, and for each pair of tokens.
    kept: dict[str, list[float]] = field(default_factory=dict)

    def whole_modules(self, lora: Lora) -> list[str]:
        return whole_modules(lora, self.trained, self.aliases)

    def adapter_tensors(self, lora: Lora) -> dict[str, list[int]]:
        """Returns all that a LoRA run trains: the adapters, and the modules that train whole."""
        whole = self.whole_modules(lora)
        shapes = {name: shape for name, shape in self.trained.items() if lies_in(name, whole)}
        for layer, (inputs, outputs) in self.linear_layers.items():
            is_target = not lora.targets or any(names_layer(target, layer) for target in lora.targets)
            if is_target and not lies_in(layer, whole):
                shapes |= {layer + DOWN: [lora.rank, inputs], layer + UP: [outputs, lora.rank]}
        for layer, (experts, inputs, outputs) in self.stacked_layers.items():
            if lora.experts and not lies_in(layer, whole):
                shapes |= {layer + DOWN: [experts * lora.rank, inputs], layer + UP: [outputs, experts * lora.rank]}
        return shapes

    def lora_parameters(self, lora: Lora) -> int:
        """Counts what a LoRA run trains."""
        return sum(map(math.prod, self.adapter_tensors(lora).values()))

    def quantized_parameters(self, lora: Lora) -> int:
        """Counts the weights of linear layers that model.quantize keeps in 4 bits."""
        whole = self.whole_modules(lora)
        return sum(math.prod(widths) for layer, widths in self.linear_layers.items() if not lies_in(layer, whole))

    def quantized_experts(self, lora: Lora) -> int:
        whole = self.whole_modules(lora)
        return sum(size for name, size in self.expert_stacks.items() if not lies_in(name, whole))
