"""A model's dimensions, as far as the resolver needs them."""

from dataclasses import dataclass

from trainyard.config.sections.model import Model

BYTES_VOCAB = 257  # every byte, and the end of a document


@dataclass(frozen=True, kw_only=True)
class Shape:
    family: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocab: int
    context: int
    tied: bool
    experts: int = 0
    experts_per_token: int = 1
    mlp_matrices: int = 3
    block_vectors: int  # elements of one block's norm gains and biases
    outer_extra: int  # elements of the final norm and of learned positions
    rope_theta: float = 10_000.0
    norm_eps: float = 1e-5
    dtype: str | None = None  # in which the pretrained weights were saved

    @property
    def attention_parameters(self) -> int:
        return 2 * self.hidden * self.head_dim * (self.heads + self.kv_heads)

    @property
    def mlp_parameters(self) -> int:
        """Of the dense MLP, or of one expert."""
        return self.mlp_matrices * self.hidden * self.ffn

    @property
    def block_parameters(self) -> int:
        mlps = self.mlp_parameters * max(self.experts, 1) + self.experts * self.hidden
        return self.attention_parameters + mlps + self.block_vectors

    @property
    def embedding_parameters(self) -> int:
        return self.vocab * self.hidden

    @property
    def parameters(self) -> int:
        embeddings = self.embedding_parameters * (1 if self.tied else 2)
        return self.layers * self.block_parameters + embeddings + self.outer_extra


def decoder_shape(model: Model, vocab: int) -> Shape:
    return Shape(
        family="decoder",
        layers=model.layers,
        hidden=model.hidden,
        heads=model.heads,
        kv_heads=model.kv_heads,
        head_dim=model.hidden // model.heads,
        ffn=model.ffn or 3 * model.hidden,
        vocab=vocab,
        context=model.context,
        tied=model.tie_embeddings,
        experts=model.experts,
        experts_per_token=model.experts_per_token if model.experts else 1,
        block_vectors=2 * model.hidden,
        outer_extra=model.hidden,
        rope_theta=model.rope_theta,
        norm_eps=model.norm_eps,
    )


def loss_chunk_tokens(vocab: int, hidden: int) -> int:
    """How many tokens' logits exist at once on a rank that holds `vocab` rows of the output layer."""
    # With far fewer tokens than the hidden width, reading the weights would outweigh the arithmetic.
    return max((1 << 24) // vocab, hidden // 4, 1)
