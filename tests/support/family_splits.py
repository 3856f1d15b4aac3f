"""Splits a tiny model of one type over two real ranks, wherever the check allows it, beside plain transformers."""

from contextlib import suppress

import torch
import torch.distributed as dist
from transformers import AutoConfig

from tests.support.families import NO_DEFAULT, NOT_BUILT, REFUSED
from tests.support.hf_runs import mean_loss
from trainyard.errors import Refused, first_line
from trainyard_plugins.base.mesh import Axis, Mesh
from trainyard_plugins.models.hf.architecture import from_config, skeleton, text_settings
from trainyard_plugins.models.hf.networks import network_for
from trainyard_plugins.models.hf.parallel.splitting import split_model
from trainyard_plugins.models.hf.survey.answer import survey
from trainyard_plugins.models.hf.survey.miniature import miniatures
from trainyard_plugins.models.hf.survey.probe import quietly
from trainyard_plugins.objectives.criterion import Criterion
from trainyard_plugins.objectives.next_token import NextToken

EXACT, WRONG = "exact", "WRONG"
WAYS = ("tp", "sequence", "ep")
POSITIONS = torch.cat([torch.arange(length) for length in (9, 7)])[None]


def default_config(family):
    return AutoConfig.for_model(family, **NO_DEFAULT.get(family, {}))


def has_plan(config):
    text = config.get_text_config()
    return bool(text.base_model_tp_plan or text.base_model_ep_plan)


def surveyed(family):
    """Returns a tiny config, and what the check finds of it."""
    config = default_config(family)
    if text_settings(config).get("num_key_value_heads") == 1:
        config.get_text_config().num_key_value_heads = 2
    with suppress(Refused):  # transformers cannot build some of its default configs
        for small in miniatures(config, tp=2):
            small.get_text_config().output_router_logits = False  # the reference has no balancing loss
            with suppress(Refused):
                return small, survey(small)
    return None, None


def batch_of(seed):
    tokens, labels = torch.randint(20, 120, (2, *POSITIONS.shape), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": tokens, "labels": labels, "position_ids": POSITIONS}


def plain_gradients(config):
    torch.manual_seed(1)
    plain = from_config(config, attn_implementation="eager", experts_implementation="eager").eval()
    with torch.no_grad():
        for parameter in plain.parameters():
            if parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=0.03)
    (mean_loss(plain, [batch_of(0), batch_of(1)]) * 2 * POSITIONS.numel()).backward()
    return plain


def gradient_of(parameter):
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


def try_way(way, config, route, plain):
    """Under ep each rank has a row of its own."""
    pair = Axis(dist.get_rank(), 2, dist.group.WORLD)
    model = skeleton(config)
    placements, _ = split_model(model, Mesh(expert=pair) if way == "ep" else Mesh(tensor=pair), way == "sequence")
    assert any(part.box.shape != part.full_shape for part in placements.values())
    for name, buffer in model.named_buffers():
        buffer.copy_(plain.get_buffer(name))
    for parameter, part in placements.items():
        values = plain.get_parameter(part.name).detach()[part.box.slices()].contiguous().clone()
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(values, parameter.requires_grad))
    network = network_for(route, model, Criterion(NextToken()), pair).eval()
    rows = [batch_of(pair.rank)] if way == "ep" else [batch_of(0), batch_of(1)]
    network({name: torch.cat([row[name] for row in rows]) for name in rows[0]}, None, 1.0).loss_sum.backward()

    floor, wrong = 1e-6 * torch.nn.utils.get_total_norm(map(gradient_of, plain.parameters())), []
    for parameter, part in placements.items():
        ours, theirs = gradient_of(parameter), gradient_of(plain.get_parameter(part.name))[part.box.slices()]
        if way == "ep" and not part.split_by_ep:
            ours = pair.sum_(ours.contiguous())
        if not (ours - theirs).norm() <= 1e-3 * theirs.norm() + floor:
            wrong.append(part.name)
    wrong = [name for names in pair.gather(wrong) for name in names]
    return (WRONG, wrong[0]) if wrong else (EXACT, "")


def try_splits(family):
    """A collective of two ranks. Returns a result and its cause for each way."""
    with quietly():
        answer = [surveyed(family) if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(answer)  # noqa: TID251 - between a test's own two ranks, on loopback
        config, found = answer[0]
        if found is None or found.splitting is None:
            return dict.fromkeys(WAYS, (NOT_BUILT, ""))
        allowed, results, plain = found.splitting, {}, None
        tp_problem = allowed.tp_problem or (allowed.tp_divides % 2 and "its heads do not divide")
        ep_problem = allowed.ep_problem or (allowed.experts % 2 and "its experts do not divide")
        for way, problem in zip(WAYS, (tp_problem, tp_problem or allowed.sequence_problem, ep_problem), strict=True):
            if problem:
                results[way] = (REFUSED, problem)
                continue
            plain = plain or plain_gradients(config)
            try:
                results[way] = try_way(way, config, found.route, plain)
            except Exception as error:
                results[way] = (WRONG, first_line(error))
        return results
