"""How far attention reaches, given the documents in the rows and the model's windows."""

from trainyard.plan.families import shortest_window
from trainyard.resolver.draft import Draft


def attended_span(draft: Draft) -> float:
    """Returns the keys that a query attends to, on average. Unread data is taken to fill each row with one document."""
    lengths = draft.facts.timing.document_lengths or {draft.config.row_tokens: 1}
    whole = _span(lengths, draft.config.row_tokens)
    window = shortest_window(draft.model_settings) if draft.config.model.is_hugging_face else None
    if not window:
        return whole
    kinds = draft.model_settings.get("layer_types") or ["sliding_attention"]
    windowed = kinds.count("sliding_attention") / len(kinds)
    return windowed * _span(lengths, window) + (1 - windowed) * whole


def _span(lengths: dict[int, int], window: int) -> float:
    pairs = tokens = 0
    for length, count in lengths.items():
        reach = min(length, window)
        pairs += count * reach * (2 * length - reach)
        tokens += count * length
    return pairs / (2 * tokens)
