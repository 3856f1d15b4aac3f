"""Splits a small model as a run would, and compares its loss and gradients with those of the whole."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainyard.errors import first_line
from trainyard_plugins.base.blueprint import Placements, whole_placements
from trainyard_plugins.base.mesh import Mesh
from trainyard_plugins.models.hf.anatomy import text_blocks
from trainyard_plugins.models.hf.architecture import from_config
from trainyard_plugins.models.hf.networks import network_for
from trainyard_plugins.models.hf.parallel.splitting import split_model
from trainyard_plugins.models.hf.parallel.stages import Stage
from trainyard_plugins.models.hf.survey.probe import FIRST_TOKEN, TOKENS
from trainyard_plugins.models.hf.survey.thread_ranks import ThreadRanks
from trainyard_plugins.objectives.criterion import Criterion
from trainyard_plugins.objectives.next_token import NextToken

TOKENS_PER_RANK = 6
NOISE = 0.03
# Of a parameter's own gradient and, as some are zero but for rounding, of that of the whole model.
TOLERANCE, FLOOR = 1e-3, 1e-6


class SplitTrial:
    """Each method returns what went wrong, or None."""

    def __init__(self, config: Any, route: str, tp: int) -> None:
        torch.manual_seed(0)
        self.route, self.tp, self.model = route, tp, from_config(config).eval()
        with torch.no_grad():
            for parameter in self.model.parameters():  # a weight of zero would hide the gradients behind it
                if parameter.is_floating_point():
                    parameter.add_(torch.randn_like(parameter), alpha=NOISE)
        length, vocab = TOKENS_PER_RANK * max(tp, 2), config.get_text_config().vocab_size
        tokens, labels = torch.randint(FIRST_TOKEN, FIRST_TOKEN + TOKENS, (2, 2, length)) % vocab
        self.batch = {"input_ids": tokens, "labels": labels, "position_ids": torch.arange(length).repeat(2, 1)}
        whole = self._skeleton()
        placements = whole_placements(whole)
        self.loss = self._backward(self._network(whole, placements))
        self.gradients = {part.name: _gradient(parameter) for parameter, part in placements.items()}
        self.floor = FLOOR * torch.nn.utils.get_total_norm(self.gradients.values())

    def tensor_parallel(self, splits_stream: bool) -> str | None:
        ranks = ThreadRanks(self.tp)
        return self._problem(ranks, [Mesh(tensor=axis) for axis in ranks.axes], splits_stream)

    def expert_parallel(self, ep: int) -> str | None:
        ranks = ThreadRanks(ep)
        return self._problem(ranks, [Mesh(expert=axis) for axis in ranks.axes], False)

    def pipeline(self) -> str | None:
        """Each block is a stage, and each row a micro-batch."""
        try:
            stages = [self._stage(index) for index in range(len(text_blocks(self.model)))]
            loss = sum(self._through(stages, row) for row in range(len(self.batch["input_ids"])))
        except Exception as error:  # a family that cannot be cut may fail in any way
            return f"fails: {first_line(error)}"
        if not abs(loss - self.loss) <= TOLERANCE / 100 * self.loss:
            return "gives another loss"
        sums: dict[str, Any] = dict.fromkeys(self.gradients, 0)
        for parameter, part in (pair for _, placements in stages for pair in placements.items()):
            sums[part.name] += _gradient(parameter)
        wrong = (name for name, expected in self.gradients.items() if not self._is_near(sums[name], expected))
        return next((f"gives another gradient for {name}" for name in wrong), None)

    def _stage(self, index: int) -> tuple[Any, Placements]:
        model = self._skeleton()
        network, placements = network_for(self.route, model, Criterion(NextToken())).eval(), whole_placements(model)
        network.stage = Stage(model, range(index, index + 1))
        return network, self._filled(network.stage.own(model, placements))

    def _through(self, stages: list[tuple[Any, Placements]], row: int) -> float:
        batch, hidden = {name: field[row, None] for name, field in self.batch.items()}, None
        for network, _ in stages:
            hidden, loss = network(batch, hidden, 1.0)
        loss.backward()
        return loss.item()

    def _is_near(self, gradient: Tensor, expected: Tensor) -> bool:
        return bool((gradient - expected).norm() <= TOLERANCE * expected.norm() + self.floor)

    def _problem(self, ranks: ThreadRanks, meshes: list[Mesh], splits_stream: bool) -> str | None:
        try:
            models = [self._skeleton() for _ in meshes]
            placed = [split_model(model, mesh, splits_stream)[0] for model, mesh in zip(models, meshes, strict=True)]
            networks = map(self._network, models, placed)
            losses = ranks.run([partial(self._backward, network) for network in networks])
        except Exception as error:  # a family that cannot be split may fail in any way
            return f"fails: {first_line(error)}"
        if not all(abs(loss - self.loss) <= TOLERANCE / 100 * self.loss for loss in losses):
            return "gives another loss"
        for placements, mesh in zip(placed, meshes, strict=True):
            for parameter, part in placements.items():
                senders = mesh.expert.size if part.split_by_ep else 1  # all ranks have the same batch
                expected = self.gradients[part.name][part.box.slices()] * senders
                if not self._is_near(_gradient(parameter), expected):
                    return f"gives another gradient for {part.name}"
        return None

    def _skeleton(self) -> Any:
        on_meta = {id(old): nn.Parameter(old.to("meta"), old.requires_grad) for old in self.model.parameters()}
        return copy.deepcopy(self.model, on_meta)

    def _filled(self, placements: Placements) -> Placements:
        for parameter, part in placements.items():
            values = self.model.get_parameter(part.name).detach()[part.box.slices()].contiguous().clone()
            torch.utils.swap_tensors(parameter, nn.Parameter(values, parameter.requires_grad))
        return placements

    def _network(self, model: Any, placements: Placements) -> Any:
        self._filled(placements)
        return network_for(self.route, model, Criterion(NextToken())).eval()

    def _backward(self, network: Any) -> float:
        loss = network(self.batch, None, 1.0).loss_sum
        loss.backward()
        return loss.item()


def _gradient(parameter: nn.Parameter) -> Tensor:
    return torch.zeros(parameter.shape) if parameter.grad is None else parameter.grad
