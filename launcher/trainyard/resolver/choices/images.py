"""What data with images asks of the model and the optimizer."""

import re
from typing import Any

from trainyard.resolver.draft import Draft, with_choices


def with_tower(draft: Draft) -> Draft:
    if not (draft.facts.data.has_images and draft.config.model.is_hugging_face):
        return draft
    draft = with_choices(
        draft, {"model.train_vision": []}, "the tower and the projector are frozen unless you name them"
    )
    return with_choices(draft, {"train.compile": False}, "passes with images vary in shape")


def vision_groups(draft: Draft) -> list[dict[str, Any]]:
    """Returns the entries of optimizer.groups for the parts' own rates. A projector may lie within its tower."""
    parts, groups = draft.facts.survey.vision if draft.facts.survey else {}, list[dict[str, Any]]()
    names = {part: "|".join(map(re.escape, parts.get(part, ()))) for part in ("projector", "tower")}
    for part, modules in names.items():
        if (
            modules
            and draft.config.has_effect(f"optimizer.{part}_lr")
            and (rate := draft.config[f"optimizer.{part}_lr"])
        ):
            besides = f"(?!({names['projector']})[.])" if part == "tower" and names["projector"] else ""
            groups.append({"pattern": f"^{besides}({modules})[.]", "lr": rate})
    return groups


def with_vision_rates(draft: Draft) -> Draft:
    groups = vision_groups(draft)
    return (
        with_choices(draft, {"optimizer.groups": groups}, "for the rates of tower and projector") if groups else draft
    )
