from dataclasses import dataclass

from trainyard.config.keys import LEARNING, Needs, key

BUILT_IN = Needs("the built-in decoder", lambda c: c.model.is_built_in)
SHAPED = Needs("the built-in decoder without model.path", lambda c: c.model.is_built_in and not c.model.path)
EXPERTS = Needs("model.experts above 0", lambda c: SHAPED.holds(c) and c.model.experts)
FROM_PATH = Needs("model.path", lambda c: c.model.path)


@dataclass(frozen=True, kw_only=True)
class Model:
    """What is trained."""

    kind: str = key("decoder", "The model plugin: decoder (built in), hf, or an installed one.", LEARNING)
    path: str | None = key(None, "A Hugging Face model: its name on the hub, or a folder.", LEARNING)
    pretrained: bool = key(
        True, "Start from the weights at model.path; false takes its config alone.", LEARNING, FROM_PATH
    )
    layers: int = key(4, "Decoder blocks.", LEARNING, SHAPED, at_least=1, at_most=10_000)
    hidden: int = key(128, "Width of the residual stream.", LEARNING, SHAPED, at_least=2)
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
    aux_loss_weight: float = key(0.01, "Weight of the load-balancing loss.", LEARNING, EXPERTS, at_least=0)
    dropout: float | None = key(
        None, "Every dropout rate of the model. Unset: the model's own.", LEARNING, at_least=0, below=1
    )

    @property
    def is_built_in(self) -> bool:
        return self.kind == "decoder"


@dataclass(frozen=True, kw_only=True)
class Lora:
    """Low-rank adapters, trained in place of the model's own weights."""
