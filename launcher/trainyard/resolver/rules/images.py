"""Chats with images."""

import re
from collections.abc import Iterator
from typing import Any

from trainyard.plan.survey import PACKED_ROUTES
from trainyard.resolver.draft import Draft
from trainyard.resolver.findings import WARNING, Problem
from trainyard.resolver.rules.rule import rule

_DEGREES = ("parallel.tp", "parallel.pp", "parallel.cp")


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


@rule("sees-images", keys=("model.path", "data.path"))
def sees_images(draft: Draft) -> Iterator[Problem]:
    """A miniature of the model must give each chat of a packed row what its own forward pass gives that chat alone."""
    config, survey, found = draft.config, draft.facts.survey, draft.facts.image_survey
    if not draft.facts.data.has_images:
        return
    if not config.model.is_hugging_face:
        yield Problem("The data has images, which only model=hf can see. Name a vision-language model there.")
    elif not config.model.sees:
        yield Problem("The data has images, so the model needs its tower.", [{"model.train_vision": []}])
    elif survey and survey.shape and not survey.vision:
        yield Problem("The data has images, and this model has no tower for them. Name a vision-language model.")
    elif survey and survey.route and survey.route not in PACKED_ROUTES:
        yield Problem(f"This model takes the {survey.route} route, and images need a packed one. Name another model.")
    elif found and found.problem:
        yield Problem(f"This model cannot train on images. {found.problem}")


@rule("images-fit-task", keys=("task.kind", "data.path"))
def images_fit_task(draft: Draft) -> Iterator[Problem]:
    """Images go with a loss on the answers' tokens, in fp32 or half precision."""
    config = draft.config
    if config.model.sees and config.task.has_score_head:
        yield Problem("A reward model cannot have a tower for images. Use task=dpo, or data without them.")
    if not draft.facts.data.has_images:
        return
    if config.task.is_distill:
        yield Problem("A teacher is not shown images. Use data without them.")
    if config.has_effect("data.learn") and config.data.learn != "answers":
        yield Problem("An image's tokens cannot be learned.", [{"data.learn": "answers"}], ("data.learn",))
    if config.precision.fp8 != "none":
        message = "fp8 needs a number of tokens that images do not keep to."
        yield Problem(message, [{"precision.fp8": "none"}], ("precision.fp8",))


@rule("images-layout", keys=(*_DEGREES, "sharding.stage"))
def images_layout(draft: Draft) -> Iterator[Problem]:
    """The tower runs whole on each rank. Where ZeRO pairs the ranks' layers by their order, that must be one order."""
    config, found = draft.config, draft.facts.image_survey
    if config.model.sees and (split := [name for name in _DEGREES if config[name] > 1]):
        whole = dict.fromkeys(split, 1)
        yield Problem(
            f"A model with its tower cannot be split by {' and '.join(split)}. Shard it with sharding.stage=3.",
            [whole, whole | {"sharding.stage": 3}],
            keys=tuple(split),
        )
    if found and not found.same_path and draft.parallel.sharding > 1:
        trains_in_order = config.model.train_vision and (config.sharding.stage > 1 or draft.wait_for_reduction)
        if config.sharding.stage == 3 or (config.sharding.stage and trains_in_order):
            yield Problem(
                "This family calls its tower's layers once for each image, so ranks with unlike images would part.",
                [{"sharding.stage": 1, "sharding.overlap": False}],
                keys=("sharding.stage", "sharding.overlap"),
            )


@rule("vision-parts", keys=("model.train_vision",))
def vision_parts(draft: Draft) -> Iterator[Problem]:
    """A part that is to train must exist, and the data must have images for it."""
    config, survey, data = draft.config, draft.facts.survey, draft.facts.data
    named = config.model.train_vision if config.model.sees else None
    if named and survey and survey.shape and (absent := [part for part in named if not survey.vision.get(part)]):
        rest = [part for part in named if part not in absent]
        yield Problem(f"This model has no {absent[0]} for images.", [{"model.train_vision": rest}])
    elif named and data.prepared and not data.has_images:
        yield Problem("The data has no image for these parts to learn from.", [{"model.train_vision": []}])
    wanted = vision_groups(draft)
    if not all(group in config.optimizer.groups for group in wanted):
        others = [
            group for group in config.optimizer.groups if group["pattern"] not in {one["pattern"] for one in wanted}
        ]
        message = "optimizer.groups is set, so the rates of tower and projector must stand in it."
        yield Problem(message, [{"optimizer.groups": [*wanted, *others]}], ("optimizer.groups",))


@rule("no-images", keys=("data.max_pixels", "data.image_folder"), severity=WARNING)
def no_images(draft: Draft) -> Iterator[Problem]:
    """A key about images changes nothing in data that has none."""
    for name in ("data.max_pixels", "data.image_folder"):
        if draft.config[name] and draft.config.has_effect(name) and draft.prepared and not draft.prepared.images:
            message = f"{name} has no effect: no record has an image. data.fields.images names their field."
            yield Problem(message, [{f"~{name}": None}], (name,))
