"""The global batch, and the length of the run."""

import math
from collections.abc import Iterator
from contextlib import suppress

from trainyard.config.settings import COMMAND_LINE
from trainyard.resolver.choices.earlier import LENGTH_KEYS
from trainyard.resolver.choices.learning import USUAL_PARAMETERS, has_starting_weights
from trainyard.resolver.choices.sequences import LONGEST_TEXT, UNREAD, power_of_two
from trainyard.resolver.course import source_shares
from trainyard.resolver.draft import Draft, Underivable, divisors, with_choices, with_values

# The most tokens of a step. From scratch they follow OLMo's ladder of sizes, up to Llama's batch.
TUNING_TOKENS, PAIR_TOKENS, LORA_TOKENS, SCRATCH_TOKENS = 1 << 19, 1 << 17, 1 << 16, 1 << 22
LADDER_TOKENS, LADDER_PARAMETERS = 327_680, 108e6
MOST_PROMPTS = 64
SPARE_TOKENS = 1.1
USUAL_STEPS = 100  # that a batch should leave to an epoch
SMALL_BATCH, FEW_STEPS = 8, 16  # a smaller batch is noisy, and is taken only to leave this many steps
FEWEST_STEPS = 8  # below which GPUs share sequences, in place of each taking its own
FOR_WARMUP = "schedule.warmup_steps asks for so many"
UNCOUNTED = "a first try, as your dataset could not be counted"


def with_epochs(draft: Draft) -> Draft:
    if not all(map(draft.is_open, LENGTH_KEYS)):
        return draft
    if draft.config.data.kind == "sample" and draft.config.data.is_built_in:
        return with_choices(draft, {"train.steps": draft.config.train.steps}, "for the sample text")
    return with_choices(draft, {"train.epochs": 1.0}, "one pass over your data")


def without_uncounted_epochs(draft: Draft) -> Draft:
    """The user's own dataset may open only on the nodes, and then the length of an epoch is not known."""
    own = draft.facts.own_data
    if own and own.problem and "train.epochs" in draft.validated.chosen:
        return _in_steps(draft, draft.config.train.steps, UNCOUNTED)
    return draft


def with_warmup_held(draft: Draft) -> Draft:
    """Lengthens a run whose length was chosen, until it holds the warm-up that the user set."""
    warmup, chosen = draft.config.schedule.warmup_steps, draft.validated.chosen
    with suppress(Underivable):
        is_ours = "train.steps" in chosen or "train.epochs" in chosen
        if warmup and is_ours and not draft.facts.run.plan and draft.steps < warmup:
            return _in_steps(draft, warmup, FOR_WARMUP)
    return draft


def _in_steps(draft: Draft, steps: int, reason: str) -> Draft:
    others = {name: why for name, why in draft.validated.chosen.items() if name != "train.epochs"}
    draft = with_values(draft, {"train.steps": steps, "train.epochs": None})
    draft.validated.chosen = others | {"train.steps": reason}
    return draft


def batch_options(draft: Draft) -> Iterator[Draft]:
    """Yields the best global batch, and then others for which a layout may be found."""
    try:
        options = list(_sizes(draft)) if draft.is_open("batch.global_size") else []
    except Underivable:
        options = []
    if not options or (draft.config.batch.micro_size and draft.config.batch.accumulation):
        yield draft
    for size, reason in options:
        yield with_choices(draft, {"batch.global_size": size}, reason)


def _sizes(draft: Draft) -> Iterator[tuple[int, str]]:
    batch, parallel = draft.config.batch, draft.config.parallel
    draft.require("batch.micro_size", "batch.accumulation", "batch.default_size")
    copies = parallel.dp or max(1, draft.world_size // (parallel.cp * parallel.tp * parallel.pp))
    each = (batch.micro_size or 1) * (batch.accumulation or 1)
    if batch.micro_size and batch.accumulation:
        for fewer in reversed(divisors(copies)[:-1]):
            yield each * fewer, "micro_size * accumulation * dp, with the most copies of the model that fit"
        return
    if not draft.is_open("batch.default_size"):
        yield batch.default_size, "batch.default_size"
        return
    wanted, reason = _wanted(draft)
    if not batch.accumulation:  # a pipeline needs a micro-batch for each stage
        wanted = max(wanted, copies * each * parallel.pp if parallel.pp > 1 else 0)
    size = shareable_size(wanted, copies * each)
    is_yours = draft.config.data.kind != "sample"
    if draft.device == "cuda" and is_yours and draft.samples and draft.samples < FEWEST_STEPS * size:
        smaller = [each * fewer for fewer in divisors(copies) if wanted <= each * fewer < size]
        yield from ((other, reason) for other in smaller)
    yield size, reason if size == wanted or reason == UNREAD else f"{reason}, and so that the ranks can share it"


def shareable_size(wanted: int, unit: int) -> int:
    """Returns the nearest multiple."""
    return max(1, (2 * wanted + unit) // (2 * unit)) * unit


def _wanted(draft: Draft) -> tuple[int, str]:
    config = draft.config
    if not config.data.is_built_in:
        return config.batch.default_size, "a first try, for a dataset of your own"
    if config.data.kind == "sample":
        return config.batch.default_size, "for the sample text"
    largest = MOST_PROMPTS if config.data.has_prompts else power_of_two(_most_tokens(draft) / config.data.seq_len)
    samples = draft.expected_tokens / config.data.seq_len if draft.samples is None else draft.samples
    if config.train.tokens:
        samples = min(samples or math.inf, round(config.train.tokens / config.data.seq_len))
    if not samples and not draft.prepared:  # it is on the hub, or on a volume that is not here
        return largest, UNREAD
    size = max(power_of_two(samples / USUAL_STEPS), min(SMALL_BATCH, power_of_two(samples / FEW_STEPS)))
    if not draft.prepared:
        return min(size, largest), UNREAD
    if size >= largest:
        return largest, "the usual tokens of a step for this kind of run"
    return size, f"for {samples:,} {'prompts' if config.data.has_prompts else 'sequences'}"


def with_typed_length(draft: Draft) -> Draft:
    """A length on the command line takes the place of a file's train.tokens."""
    if not draft.config.train.tokens:
        return draft
    settings = draft.validated.settings
    typed = [name for name in LENGTH_KEYS if name in settings.values and settings.origin(name) == COMMAND_LINE]
    return with_values(draft, {"train.tokens": None}) if typed and "train.tokens" not in typed else draft


def with_reading_limit(draft: Draft) -> Draft:
    """A data set on the hub may be a thousand times what the run needs, so it is read only so far."""
    config, data = draft.config, draft.config.data
    if not (config.has_effect("data.max_tokens") and draft.facts.data.is_on_hub) or draft.facts.run.plan:
        return draft
    if config.train.tokens:
        tokens = config.train.tokens
    elif config.train.epochs is None:
        sequence = LONGEST_TEXT if draft.is_open("data.seq_len") else data.seq_len
        tokens = config.train.steps * (
            config.batch.global_size * sequence if config.batch.global_size else SCRATCH_TOKENS
        )
    else:
        return draft
    with suppress(Underivable):
        # With no weights, each source's share goes by its size, which only reading it whole would tell.
        shares = source_shares(data, [1.0] if data.source_count == 1 else [0.0] * data.source_count)
        limits = tuple(math.ceil(SPARE_TOKENS * tokens * share) for share in shares)
        return with_choices(draft, {"data.max_tokens": limits}, "what the run needs, and a tenth more")
    return draft


def _most_tokens(draft: Draft) -> float:
    if draft.config.lora.rank or draft.facts.data.has_images:  # a step's pixels wait in the host's memory
        return LORA_TOKENS
    if draft.config.task.requires.pairs:
        return PAIR_TOKENS
    if has_starting_weights(draft):
        return TUNING_TOKENS
    if draft.config.model.is_custom:
        return LORA_TOKENS
    parameters = draft.known_shape.parameters if draft.known_shape else USUAL_PARAMETERS
    return min(SCRATCH_TOKENS, LADDER_TOKENS * (parameters / LADDER_PARAMETERS) ** (2 / 3))
