"""A run's weights, config and tokenizer, as transformers and PEFT load them."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from trainyard.errors import Refused
from trainyard.plan import Plan
from trainyard.plan.adapter import PREFIX, WEIGHTS
from trainyard.plan.trainable import freezes, lies_in
from trainyard_plugins.base.dtypes import DTYPES
from trainyard_plugins.checkpoints.reader import Checkpoint
from trainyard_plugins.export.configs import copy_serving_files, write_config, write_generation_config
from trainyard_plugins.export.loading import base_name
from trainyard_plugins.export.published_form import DefaultForm, PublishedForm, published_files
from trainyard_plugins.export.shards import Converter, write_file, write_shards
from trainyard_plugins.export.sources import Sources
from trainyard_plugins.export.tokenizer import run_tokenizer
from trainyard_plugins.export.tokenizer_files import write_tokenizer
from trainyard_plugins.export.weights import RunWeights
from trainyard_plugins.models.converters.lora import modules_trained_whole, names_in_adapter_files, peft_config
from trainyard_plugins.models.hf.anatomy import names_within, tied_names
from trainyard_plugins.models.hf.architecture import decoder_config, load_config, published_model, skeleton, untie
from trainyard_plugins.models.hf.classifier import classifier_skeleton
from trainyard_plugins.models.hf.starting_weights import starting_config


def write_model(
    plan: Plan,
    sources: Sources,
    checkpoints: Sequence[Checkpoint],
    folder: Path,
    converted: Converter,
    adapter: bool,
    shard_bytes: int,
) -> int:
    """Returns the number of parameters that were trained or merged."""
    config = _trained_config(plan, checkpoints[0])
    has_score_head, tokenizer = plan.config.task.has_score_head, run_tokenizer(plan.config, sources)
    model = classifier_skeleton(config) if has_score_head else skeleton(config)
    if has_score_head and plan.data and plan.data.pad_token is not None:  # by which transformers finds a text's end
        tokenizer.pad_token_id = model.config.get_text_config().pad_token_id = plan.data.pad_token
    weights, *others = (RunWeights(plan, checkpoint, model) for checkpoint in checkpoints)
    if tokenizer is not None:
        write_tokenizer(plan.config, sources, tokenizer, folder)
    if not has_score_head:
        write_generation_config(plan, sources, model.config, tokenizer, folder)
    if adapter:
        _write_adapter(plan, weights, model if has_score_head else published_model(config), folder, converted)
        return converted.elements

    files = published_files(plan)
    is_named = config.architectures in (None, [type(model).__name__]) and type(model.config) is type(config)
    has_towers_apart = not is_named and type(published_model(config)) is not type(model)
    if has_towers_apart and plan.config.model.pretrained and not files:
        raise Refused(
            f"The export needs the model's towers, from the weights at {plan.config.model.path}. Put them back."
        )
    keeps_class = bool(plan.config.model.path) and (is_named or (has_towers_apart and files is not None))
    keeps_class = keeps_class and not has_score_head
    form = PublishedForm(model, files) if files and keeps_class else DefaultForm(model)
    tensors = chain(
        converted(form.stored(weights.merged(others))), form.stored([weights.saved_buffers()]), form.untouched()
    )
    write_shards(folder, ((name, tensor.contiguous().clone()) for name, tensor in tensors), shard_bytes)
    keeps_config = keeps_class or (
        has_score_head and bool(plan.config.model.path) and type(model.config) is type(config)
    )
    write_config(
        plan, sources, model, keeps_config, tokenizer, str(DTYPES[converted.dtype]).removeprefix("torch."), folder
    )
    copy_serving_files(plan, sources, folder)
    return model.num_parameters()


def _trained_config(plan: Plan, checkpoint: Checkpoint) -> Any:
    asked = plan.config.model
    if not asked.path:
        assert plan.shape is not None
        return decoder_config(plan.shape, asked.aux_loss_weight)
    if plan.config.lora.rank or (asked.is_hugging_face and freezes(plan.config)):
        return starting_config(plan)
    # The checkpoint shows whether the output layer was tied, so the files are not needed for that.
    config = load_config(plan)
    model = skeleton(config)
    aliases = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    return config if aliases.isdisjoint(checkpoint.shapes) else untie(config)


def _write_adapter(plan: Plan, weights: RunWeights, published: Any, folder: Path, converted: Converter) -> None:
    """The layers are named as in the published class, where the text side may lie deeper than in the one trained."""
    if not weights.base_is_published:
        raise Refused(
            "These adapters were trained on other weights than those at model.path, and would be loaded onto the "
            "wrong model. Leave out --adapter, to merge them into the right one."
        )
    model, lora = weights.model, plan.config.lora
    moved = names_within(model, published)

    def renamed(name: str) -> str:
        """The output layer has one name in both classes, and PEFT's wrappers are in neither."""
        module = max((module for module in moved if lies_in(name, [module])), key=len, default="")
        return moved[module] + name.removeprefix(module) if module else name

    layers = [moved[layer] for layer in weights.adapted]
    stored = names_in_adapter_files(published, layers) | {
        renamed(name): PREFIX + renamed(name) for name in weights.stacks
    }
    tensors = ((stored[renamed(layer)] + end, tensor) for layer, end, tensor in weights.adapters())
    modules, every = modules_trained_whole(model, lora), model.named_parameters(remove_duplicate=False)
    first = tied_names(model)
    whole = (
        (PREFIX + renamed(name), weights.read_whole(first.get(name, name)))
        for name, _ in every
        if lies_in(name, modules)
    )
    write_file(folder / WEIGHTS, dict(converted(chain(tensors, whole))))
    config = peft_config(published, layers, lora)
    config.modules_to_save = list(map(renamed, modules)) or None
    config.base_model_name_or_path = base_name(plan)
    config.revision = plan.config.model.revision
    config.inference_mode = True
    config.save_pretrained(folder)
