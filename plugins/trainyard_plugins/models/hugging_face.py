"""Any causal language model of transformers."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer

from trainyard.config.sections.model import Model
from trainyard.errors import Refused
from trainyard.resolver.families import FAMILIES
from trainyard.resolver.plan import Plan
from trainyard_plugins.boxes import Box, TensorsInMemory, TensorSource
from trainyard_plugins.mesh import Mesh
from trainyard_plugins.models.autotp import split_with_autotp
from trainyard_plugins.models.blueprint import Blueprint, Output, persistent_buffers, whole_placements
from trainyard_plugins.models.loss import Vocabulary, output_loss
from trainyard_plugins.models.pretrained import PretrainedWeights, fetch, locate, weight_files
from trainyard_plugins.seeds import derive_seed
from trainyard_plugins.tasks import Batch, CausalLanguageModelling


class HuggingFaceNetwork(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.task = model, CausalLanguageModelling()
        self.takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        config, head = model.config, model.get_output_embeddings()
        self.balances_experts = bool(getattr(config, "output_router_logits", False))
        # Only in the families that we know are the logits the output layer's result and nothing more.
        self.fuses_loss = config.model_type in FAMILIES and not self.balances_experts
        if self.fuses_loss:
            vocabulary = Vocabulary(len(head.weight), softcap=getattr(config, "final_logit_softcapping", None))
            # As the layer's own forward, so that ZeRO stage 3 gathers its weight.
            head.forward = lambda hidden, labels, weight: output_loss(hidden, head.weight, labels, weight, vocabulary)

    def forward(self, batch: Batch, incoming: Tensor | None, loss_weight: float) -> Output:
        inputs = {"input_ids": batch["input_ids"], "use_cache": False}
        if self.takes_positions:  # transformers keeps documents apart by where their positions start again
            inputs["position_ids"] = batch["position_ids"]
        if self.fuses_loss:
            hidden = self.model.base_model(**inputs).last_hidden_state
            return Output(None, self.model.get_output_embeddings()(hidden, batch["labels"], loss_weight))
        result = self.model(**inputs)
        loss = self.task.loss_sum(result, batch)
        if self.balances_experts and self.training:
            loss = loss + result.aux_loss * (self.model.config.router_aux_loss_coef * self.task.count(batch))
        return Output(None, loss)


def load_config(model: Model) -> Any:
    file = fetch(model.path or "", "config.json")
    try:
        config = AutoConfig.from_pretrained(file and file.parent, trust_remote_code=False)
    except Exception as error:
        raise Refused(f"transformers cannot read the config of model.path: {str(error)[:400]}") from error
    if model.dropout is not None:
        for name, value in config.to_dict().items():
            if name.endswith(("dropout", "pdrop", "dropout_prob", "dropout_rate")) and isinstance(value, int | float):
                setattr(config, name, model.dropout)
    return config


def from_config(config: Any) -> Any:
    try:
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
    except ValueError as error:
        raise Refused(f"model.path is not a causal language model: {str(error).splitlines()[0]}") from error


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Buffers stay real: some, such as rotary frequencies, are computed and never saved."""

    def move(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(move):
        yield


def _weights(model: Any, plan: Plan) -> TensorSource:
    asked = plan.config.model
    if not asked.pretrained:
        torch.manual_seed(derive_seed(plan.config.train.seed, "weights"))
        return TensorsInMemory(from_config(model.config).state_dict())
    files = PretrainedWeights(weight_files(asked.path or ""), model.base_model_prefix)
    needed = dict(model.named_parameters()) | persistent_buffers(model)
    if not files.lacks({name: tuple(tensor.shape) for name, tensor in needed.items()}):
        return files
    # transformers renames or merges these files' tensors as it loads them, which takes a whole copy.
    try:
        loaded, info = AutoModelForCausalLM.from_pretrained(
            locate(asked.path or ""), dtype="auto", trust_remote_code=False, output_loading_info=True
        )
    except (OSError, RuntimeError) as error:
        raise Refused(f"The weights of model.path cannot be loaded: {str(error)[:400]}") from error
    if info["missing_keys"]:
        raise Refused(f"The weights of model.path lack {sorted(info['missing_keys'])[0]}. Name a whole model.")
    return TensorsInMemory(loaded.state_dict())


def blueprint(plan: Plan, mesh: Mesh) -> Blueprint:
    with parameters_on_meta():
        model = from_config(load_config(plan.config.model))
    source, buffers = _weights(model, plan), persistent_buffers(model)
    for name, buffer in buffers.items():
        buffer.copy_(source.read(name, Box.whole(buffer.shape)))
    placements = split_with_autotp(model, mesh.tensor) if mesh.tensor.size > 1 else whole_placements(model)
    blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    known = model.config.model_type in FAMILIES
    return Blueprint(HuggingFaceNetwork(model), placements, source, blocks, buffers, same_path_on_all_ranks=known)
