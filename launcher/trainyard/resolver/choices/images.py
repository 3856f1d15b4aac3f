"""What data with images asks of the model and the optimizer."""

from trainyard.resolver.draft import Draft, with_choices
from trainyard.resolver.rules.images import vision_groups


def with_tower(draft: Draft) -> Draft:
    if not (draft.facts.data.has_images and draft.config.model.is_hugging_face):
        return draft
    draft = with_choices(
        draft, {"model.train_vision": []}, "the tower and the projector are frozen unless you name them"
    )
    return with_choices(draft, {"train.compile": False}, "passes with images vary in shape")


def with_vision_rates(draft: Draft) -> Draft:
    groups = vision_groups(draft)
    return (
        with_choices(draft, {"optimizer.groups": groups}, "for the rates of tower and projector") if groups else draft
    )
