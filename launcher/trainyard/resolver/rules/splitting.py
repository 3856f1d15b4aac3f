"""Whether the model's layers and experts can be split as asked."""

import re
from collections.abc import Iterator
from itertools import accumulate, pairwise

from trainyard.plan.splitting import Splitting
from trainyard.resolver.attention import has_dropout
from trainyard.resolver.draft import Draft, Underivable
from trainyard.resolver.findings import Problem
from trainyard.resolver.rules.layout import lower_degrees
from trainyard.resolver.rules.rule import rule

_STREAM_DROPOUT = re.compile(r"(resid|hidden|mlp)\w*drop|^dropout(_rate)?$")


def _splitting(draft: Draft) -> Splitting | None:
    """Returns None for another model than a Hugging Face one. The ranks ask where transformers could not be asked."""
    survey = draft.facts.survey
    if not draft.config.model.is_hugging_face or survey is None or survey.shape is None:
        return None
    return survey.splitting or Splitting(
        tp_problem=survey.untried, ep_problem=survey.untried, pp_problem=survey.untried
    )


def _tp_splitting(draft: Draft) -> Splitting | None:
    """Skips the rule for a model that tp-model refuses."""
    splitting = _splitting(draft)
    if splitting and splitting.tp_problem:
        raise Underivable
    return splitting


def _refusal(draft: Draft, splitting: Splitting | None, name: str) -> str | None:
    if splitting is None:
        return None
    asked = draft.config.parallel
    return splitting.refusals(draft.shape.family, asked.tp, asked.ep, asked.pp, asked.splits_stream).get(name)


@rule("tp-model", keys=("parallel.tp", "model.kind"))
def tp_model(draft: Draft) -> Iterator[Problem]:
    """Tensor parallelism needs to know how the layers split.

    A Hugging Face family says so in its plan. A miniature that is split by it must give the gradients of the whole.
    """
    model, splitting = draft.config.model, _splitting(draft)
    if draft.config.parallel.tp == 1:
        return
    if model.is_custom:
        yield Problem(
            f"A {draft.validated.shown('model._target_') or model.kind} model cannot be split by tp. The built-in "
            "decoder can, and so can most Hugging Face models. ZeRO stage 3 shards any model.",
            [{"parallel.tp": 1}],
        )
    elif splitting and splitting.tp_problem:
        message = f"{_refusal(draft, splitting, 'parallel.tp')} ZeRO stage 3 shards any model."
        yield Problem(message, [{"parallel.tp": 1}], ("parallel.tp", "model.path"))


@rule("tp-divides-kv-heads", keys=("parallel.tp", "model.kv_heads"))
def tp_divides_kv_heads(draft: Draft) -> Iterator[Problem]:
    """Each tensor-parallel rank holds whole KV heads, so tp must divide their number."""
    tp, kv_heads = draft.config.parallel.tp, draft.shape.kv_heads
    splitting = _splitting(draft)
    if kv_heads % tp and not (splitting and splitting.tp_problem):
        yield Problem(
            f"{kv_heads} KV heads cannot be split evenly over {tp} ranks.",
            lower_degrees("parallel.tp", tp, kv_heads),
            keys=("parallel.tp", "model.path") if draft.facts.model else None,
        )


@rule("tp-divides-widths", keys=("parallel.tp", "model.path"))
def tp_divides_widths(draft: Draft) -> Iterator[Problem]:
    """A Hugging Face model's heads, and the layers whose parts its plan gathers, are cut into equal parts."""
    tp, splitting = draft.config.parallel.tp, _tp_splitting(draft)
    refusal = _refusal(draft, splitting, "parallel.tp")
    if splitting and refusal and draft.shape.kv_heads % tp == 0:
        yield Problem(refusal, lower_degrees("parallel.tp", tp, splitting.tp_divides))


@rule("tp-within-widths", keys=("parallel.tp", "model.ffn", "model.vocab"))
def tp_within_widths(draft: Draft) -> Iterator[Problem]:
    """The MLP and the vocabulary need not divide by tp, but each rank must get some of both."""
    tp, splitting = draft.config.parallel.tp, _tp_splitting(draft)
    narrowest = (splitting and splitting.narrowest) or min(draft.shape.ffn, draft.shape.vocab)
    if narrowest < tp <= draft.shape.kv_heads:
        yield Problem(f"A width of {narrowest} cannot be split over {tp} ranks.", lower_degrees("parallel.tp", tp, tp))


@rule("sequence-model", keys=("parallel.sequence", "parallel.tp", "model.path", "model.dropout"))
def sequence_model(draft: Draft) -> Iterator[Problem]:
    """Between its attention and its MLP, a Hugging Face model must work on each token by itself.

    A miniature with a split residual stream must give the gradients of the whole. The ranks of tp draw the same
    random numbers, so dropout on that stream would repeat one mask along each sequence.
    """
    splitting = _tp_splitting(draft)
    if not (draft.config.parallel.splits_stream and splitting):
        return
    rates = [name for name in draft.model_settings if _STREAM_DROPOUT.search(name)]
    if refusal := _refusal(draft, splitting, "parallel.sequence"):
        yield Problem(refusal, [{"parallel.sequence": False}], ("parallel.sequence", "model.path"))
    elif rates and has_dropout(draft, *rates):
        yield Problem(
            f"This model has dropout on its residual stream ({', '.join(rates)}), which cannot then be split.",
            [{"parallel.sequence": False}, {"model.dropout": 0}],
        )


@rule("ep-divides-experts", keys=("parallel.ep", "model.experts"))
def ep_divides_experts(draft: Draft) -> Iterator[Problem]:
    """Each expert-parallel rank holds equally many experts: the built-in decoder's, or those in a family's plan."""
    ep, model, splitting = draft.config.parallel.ep, draft.config.model, _splitting(draft)
    if ep == 1 or (model.is_hugging_face and not splitting):
        return
    keys = ("parallel.ep", "model.path") if splitting else None
    splitting = splitting or Splitting(experts=draft.shape.experts if model.is_built_in else 0)
    if not (splitting.experts or splitting.ep_problem):
        message = "ep needs a Hugging Face model or the built-in decoder with experts, such as model=tiny_moe."
        yield Problem(message, [{"parallel.ep": 1}])
    elif refusal := _refusal(draft, splitting, "parallel.ep"):
        fixes = [{"parallel.ep": 1}] if splitting.ep_problem else lower_degrees("parallel.ep", ep, splitting.experts)
        yield Problem(refusal, fixes, keys)


@rule("pp-model", keys=("parallel.pp", "model.path"))
def pp_model(draft: Draft) -> Iterator[Problem]:
    """A Hugging Face family says in its plan what comes before its blocks and after them.

    A miniature with each block on a stage of its own must give the gradients of the whole.
    """
    if refusal := _refusal(draft, _splitting(draft), "parallel.pp"):
        yield Problem(f"{refusal} ZeRO stage 3 shards any model.", [{"parallel.pp": 1}])


@rule("lora-stages", keys=("parallel.pp", "lora.targets"))
def lora_stages(draft: Draft) -> Iterator[Problem]:
    """DeepSpeed refuses a pipeline stage that has nothing to train."""
    lora, survey = draft.config.lora, draft.facts.survey
    if not (draft.config.parallel.pp > 1 and lora.rank and survey and survey.linear_layers):
        return
    adapted = {int(found[1]) for name in survey.adapter_tensors(lora) if (found := re.search(r"\.(\d+)\.", name))}
    for first, stop in pairwise(accumulate(draft.stage_layers, initial=0)):
        if adapted and adapted.isdisjoint(range(first, stop)):
            message = f"Blocks {first} to {stop - 1} make up a pipeline stage, and none of them has an adapter."
            yield Problem(message, [{"parallel.pp": 1}, {"lora.targets": []}])
            return


@rule("lora-model", keys=("lora.rank", "model.kind"))
def lora_model(draft: Draft) -> Iterator[Problem]:
    """PEFT adapts the layers of a Hugging Face model."""
    config = draft.config
    if config.lora.rank and not config.model.is_hugging_face:
        fixes = [{"model": "hf"}] if config.model.repository else []
        yield Problem("LoRA needs model=hf.", [*fixes, {"lora.rank": 0}])
