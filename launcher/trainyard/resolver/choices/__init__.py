"""Gives each unset key the value that an expert would, by the rules of docs/defaults.md."""

from collections.abc import Callable, Iterator
from operator import attrgetter

from trainyard.config.schema import Config
from trainyard.resolver.choices.batch import (
    batch_options,
    with_epochs,
    with_reading_limit,
    with_typed_length,
    with_warmup_held,
    without_uncounted_epochs,
)
from trainyard.resolver.choices.branch import with_decay_from_the_branch, with_parents_keys
from trainyard.resolver.choices.earlier import with_runs_own
from trainyard.resolver.choices.images import with_tower, with_vision_rates
from trainyard.resolver.choices.layout import with_layout, with_leanest_layout
from trainyard.resolver.choices.learning import precision_options, with_adapters, with_base_head, with_optimizer
from trainyard.resolver.choices.parent import with_parents_model
from trainyard.resolver.choices.saving import with_saves
from trainyard.resolver.choices.sequences import sequence_options
from trainyard.resolver.choices.task import with_completion_length, with_loss
from trainyard.resolver.draft import Draft, Underivable, with_choices
from trainyard.resolver.facts import Facts

Gather = Callable[[Config], Facts]
_deciding_facts = attrgetter("model", "data", "task", "train.epochs", "train.init_from")


def choose(draft: Draft, gather: Gather) -> Draft:
    """What is learned is chosen first, and gives way only where no layout can run it."""
    asked, draft = draft.config, with_runs_own(with_parents_keys(with_typed_length(draft)))
    draft = with_tower(with_loss(with_parents_model(_with_requirements(draft))))
    start = draft.config
    if _deciding_facts(start) != _deciding_facts(asked):
        draft = draft.with_facts(gather(start))
    draft = with_reading_limit(with_epochs(with_base_head(with_adapters(with_vision_rates(draft)))))
    options = (
        with_decay_from_the_branch(with_warmup_held(sized))
        for sequenced in _with_their_facts(sequence_options(draft), start, gather)
        for precise in precision_options(with_completion_length(without_uncounted_epochs(sequenced)))
        for sized in batch_options(precise)
    )
    first = None
    for option in options:
        first = first or option
        try:
            if laid_out := with_layout(option):
                return with_saves(with_optimizer(laid_out))
        except Underivable:  # a rule says why
            break
    assert first is not None
    return with_saves(with_optimizer(with_leanest_layout(first)))


def _with_requirements(draft: Draft) -> Draft:
    required = draft.facts.own_task._asdict() if draft.facts.own_task else {}
    values = {f"task.{name}": value for name, value in required.items() if value != draft.config[f"task.{name}"]}
    return with_choices(draft, values, "as your objective requires")


def _with_their_facts(options: Iterator[Draft], start: Config, gather: Gather) -> Iterator[Draft]:
    """Each length of a sequence has rows of its own. One that the sample text does not fill gives way to the next."""
    unfilled = None
    for draft in options:
        if (draft.config.data, draft.config.train.epochs) != (start.data, start.train.epochs):
            draft = draft.with_facts(gather(draft.config))
        if draft.config.data.kind == "sample" and draft.samples == 0:
            unfilled = unfilled or draft
        else:
            yield draft
    if unfilled:
        yield unfilled
