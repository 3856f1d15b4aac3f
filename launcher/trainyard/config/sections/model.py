from dataclasses import dataclass
from typing import Any, Literal

from trainyard.config.keys import LEARNING, Needs, chosen, key

VisionPart = Literal["tower", "projector"]
OURS = Needs("the built-in decoder or model=hf, without model._target_", lambda c: not c.model.is_custom)
CUSTOM = Needs("model._target_, or a model plugin of your own", lambda c: c.model.is_custom)
SHAPED = Needs("the built-in decoder without model.path", lambda c: c.model.is_built_in and not c.model.path)
EXPERTS = Needs("model.experts above 0", lambda c: SHAPED.holds(c) and c.model.experts)
SCALED = Needs("model.base_width", lambda c: SHAPED.holds(c) and c.model.base_width)
ROUTED = Needs(
    "the built-in decoder with experts, on other data than prompts",
    lambda c: c.model.is_built_in and (c.model.experts or c.model.path) and not c.data.has_prompts,
)
FROM_PATH = Needs("model.path", lambda c: c.model.repository)
WHOLE = Needs("the built-in decoder or model=hf, with lora.rank=0", lambda c: OURS.holds(c) and not c.lora.rank)
ADAPTED = Needs("lora.rank above 0", lambda c: c.lora.rank)


@dataclass(frozen=True, kw_only=True)
class Model:
    """What is trained."""

    kind: str = key("decoder", "The model plugin: decoder (built in), hf, or an installed one.", LEARNING)
    _target_: str | None = key(None, "The import path of your own model: an nn.Module class or a function.", LEARNING)
    args: dict[str, Any] = key({}, "Keyword arguments for your own model.", LEARNING, CUSTOM)
    path: str | None = key(None, "A Hugging Face model: its name on the hub, or a folder.", LEARNING, OURS)
    revision: str | None = key(
        None, "A commit, tag or branch of model.path on the hub. Unset: main.", LEARNING, FROM_PATH
    )
    pretrained: bool = key(
        True, "Start from the weights at model.path; false takes its config alone.", LEARNING, FROM_PATH
    )
    quantize: Literal["none", "nf4", "int8"] = key(
        "none", "nf4 keeps the frozen linear layers of a LoRA run in 4 bits, which is QLoRA, and int8 in 8.", LEARNING
    )
    freeze: tuple[str, ...] = key((), "Modules or parameters that do not train, by name or pattern.", LEARNING, WHOLE)
    train_only: tuple[str, ...] = key(
        (), "The only ones that train, named in the same way. Empty: all.", LEARNING, WHOLE
    )
    train_vision: tuple[VisionPart, ...] | None = chosen(
        None,
        "Which of tower and projector train, whole or with adapters. Unset: neither, and on data without images the "
        "model may be built without them.",
        LEARNING,
        Needs("model=hf", lambda c: c.model.is_hugging_face),
    )
    layers: int = key(4, "Decoder blocks.", LEARNING, SHAPED, at_least=1, at_most=10_000)
    hidden: int = key(128, "Width of the residual stream.", LEARNING, SHAPED, at_least=2)
    base_width: int | None = key(
        None,
        "The model.hidden at which the rates were tuned. With it they hold at any width (µP).",
        LEARNING,
        SHAPED,
        at_least=2,
    )
    base_head_dim: float | None = chosen(None, "The width of a head in that model.", LEARNING, SCALED, above=0)
    heads: int = key(8, "Attention heads.", LEARNING, SHAPED, at_least=1)
    kv_heads: int = key(4, "Key and value heads, shared among the heads.", LEARNING, SHAPED, at_least=1)
    ffn: int | None = key(None, "Width of the MLP. Unset: 3 * hidden.", LEARNING, SHAPED, at_least=1)
    vocab: int | None = key(None, "Embedding rows. Unset: the tokenizer's.", LEARNING, SHAPED, at_least=1)
    context: int = key(2048, "Longest sequence that the model is meant for.", LEARNING, SHAPED, at_least=1)
    rope_theta: float = key(10_000.0, "Base of the rotary frequencies.", LEARNING, SHAPED, above=1)
    norm_eps: float = key(1e-5, "Added to the mean square in RMSNorm.", LEARNING, SHAPED, above=0)
    tie_embeddings: bool = key(False, "Use the embedding as the output layer too.", LEARNING, SHAPED)
    experts: int = key(0, "Experts in each block; 0 is a dense MLP.", LEARNING, SHAPED, at_least=0)
    experts_per_token: int = key(2, "Experts that each token visits.", LEARNING, EXPERTS, at_least=1)
    aux_loss_weight: float = key(0.01, "Weight of the load-balancing loss.", LEARNING, ROUTED, at_least=0)
    balancing_loss: bool | None = key(
        None,
        "Add the experts' load-balancing loss. Unset: as output_router_logits in the model's config says.",
        LEARNING,
        Needs("model=hf, on other data than prompts", lambda c: c.model.is_hugging_face and not c.data.has_prompts),
    )
    dropout: float | None = key(
        None, "Every dropout rate of the model. Unset: the model's own.", LEARNING, OURS, at_least=0, below=1
    )

    @property
    def is_built_in(self) -> bool:
        return self.kind == "decoder" and not self._target_

    @property
    def is_hugging_face(self) -> bool:
        return self.kind == "hf" and not self._target_

    @property
    def sees(self) -> bool:
        """Says whether the model is built with its tower for images."""
        return self.is_hugging_face and self.train_vision is not None

    @property
    def is_custom(self) -> bool:
        return not (self.is_built_in or self.is_hugging_face)

    @property
    def repository(self) -> str | None:
        """model.path, where it has an effect. With a revision it is NAME@REVISION."""
        if self.is_custom or not self.path:
            return None
        return f"{self.path}@{self.revision}" if self.revision else self.path


@dataclass(frozen=True, kw_only=True)
class Lora:
    """Low-rank adapters, trained in place of the model's own weights."""

    rank: int = chosen(0, "Rank of the adapters; 0 trains the model itself.", LEARNING, at_least=0)
    alpha: float | None = key(None, "Adapters count alpha / rank times. Unset: 2 * rank.", LEARNING, ADAPTED, above=0)
    dropout: float = key(0.0, "Dropout on the adapters' input.", LEARNING, ADAPTED, at_least=0, below=1)
    targets: tuple[str, ...] = key(
        (),
        "Layers to adapt, by name, such as q_proj, or by pattern. Empty: every linear layer of the blocks.",
        LEARNING,
        ADAPTED,
    )
    experts: bool = key(False, "Adapt the stacked matrices of a mixture's experts too.", LEARNING, ADAPTED)
    modules: tuple[str, ...] = chosen(
        (), "Modules that train whole beside the adapters, such as embed_tokens and lm_head.", LEARNING, ADAPTED
    )
    init_from: str | None = key(None, "The folder of a PEFT adapter, whose training goes on.", LEARNING, ADAPTED)
