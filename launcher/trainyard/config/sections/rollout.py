from dataclasses import dataclass

from trainyard.config.keys import LAYOUT, LEARNING, OPERATIONAL, Needs, chosen, key

PROMPTS = Needs("data=prompts", lambda c: c.data.has_prompts)
ON_RANKS = Needs("data=prompts, with rollout.server unset", lambda c: c.data.has_prompts and not c.rollout.server)


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """How the model answers the prompts that it learns from."""

    samples: int = chosen(8, "Completions of each prompt, which form its group.", LEARNING, PROMPTS, at_least=1)
    max_tokens: int = chosen(512, "The most tokens of a completion.", LEARNING, PROMPTS, at_least=1)
    temperature: float = key(1.0, "Divides the logits, in sampling and in training.", LEARNING, PROMPTS, above=0)
    updates: int = key(1, "Steps that learn from each batch of completions.", LEARNING, PROMPTS, at_least=1)
    eval_samples: int = key(1, "Completions of each held-out prompt.", OPERATIONAL, PROMPTS, at_least=1)
    server: str | None = key(None, "The URL of a vLLM server that samples in place of the ranks.", OPERATIONAL, PROMPTS)
    batch_size: int | None = key(
        None, "Completions that a rank samples at once. Unset: as memory allows.", LAYOUT, ON_RANKS, at_least=1
    )
