"""Takes a tiny model of one type of transformers through check, training and export, beside plain transformers."""

import json
from contextlib import suppress
from unittest.mock import patch

import torch
import transformers
from peft import PeftModel
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM

from tests.support.hf_runs import SETTINGS, mean_loss, short_documents
from tests.support.plans import ask_in_this_process
from trainyard.errors import first_line
from trainyard.launch.start import check_and_prepare, write_plan
from trainyard.resolver.checker import Checker
from trainyard.resolver.facts import survey
from trainyard.runs.checkpoints import checkpoint_path
from trainyard.runs.folder import RunFolder
from trainyard_plugins.checkpoints.writer import write_checkpoint
from trainyard_plugins.export.exporter import export
from trainyard_plugins.models.hf.survey.miniature import miniatures
from trainyard_plugins.training.trainer import Trainer
from trainyard_plugins.verification.comparison import global_batch

TRAINS, REFUSED, FAILS, NOT_BUILT = "trains", "refused", "FAILS", "not built"
LOSS_TOLERANCE, NORM_TOLERANCE = 2e-5, 1e-3  # relative
RUN = [*SETTINGS, "model=hf", "train.steps=1", "batch.global_size=2", "sharding.stage=3"]
# What transformers' default config leaves open, and the model needs.
NO_DEFAULT = {
    "dbrx": {"d_model": 2048, "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "emu3": {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 4}},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 48},
    "phimoe": {"router_jitter_noise": 0.0},
    "reformer": {"attn_layers": ["local"] * 2, "axial_pos_embds": False},
}
_CHECKER = Checker(launching=True)


def published_class(config):
    """A model with towers is published with them."""
    has_towers = type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING and not config.is_encoder_decoder
    return AutoModelForMultimodalLM if has_towers else AutoModelForCausalLM


def save_tiny_model(family, folder):
    """Prefers a miniature that runs. If none does, the check has to notice."""
    config = AutoConfig.for_model(family, **NO_DEFAULT.get(family, {}))
    if getattr(config, "is_decoder", None) is False:
        config.is_decoder = True
    model = None
    for small in miniatures(config):
        torch.manual_seed(0)
        model = published_class(small).from_config(small, dtype=torch.float32, experts_implementation="eager").eval()
        with suppress(Exception), torch.no_grad():
            model(input_ids=torch.arange(20, 30)[None], use_cache=False)
            break
    if model is None:
        raise ValueError("its sizes could not be made small")
    with torch.no_grad():
        for parameter in model.parameters():  # gains of 1, and weights of 0 or near it, would hide a mix-up
            if parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=0.03)
    model.save_pretrained(folder)
    return folder


def load(folder):
    config = AutoConfig.from_pretrained(folder)
    model, found = published_class(config).from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager", output_loading_info=True
    )
    assert not any(found.values()), f"transformers does not load {folder.name} whole: {found}"
    return model


def tensor_names(folder):
    with safe_open(folder / "model.safetensors", "pt") as file:
        return set(file.keys())


def assert_close(ours, theirs, tolerance, what):
    assert abs(ours - theirs) <= tolerance * abs(theirs), f"{what} is {ours:.6f}, and {theirs:.6f} in transformers"


def train_one_step(plan):
    """Returns the step's metrics, its batches, their loss after the step, and the checkpoint."""
    trainer, folder = Trainer(plan), RunFolder(plan.config.run.dir)
    assert all("fused forms" in warning for warning in trainer.blueprint.warnings), trainer.blueprint.warnings
    batches, record = global_batch(trainer, 0), trainer.step()
    write_plan(plan, folder)
    write_checkpoint(checkpoint_path(folder.checkpoints, 1), trainer.snapshot(), trainer.mesh.host)
    after = trainer.engine.evaluate(batches) / sum(map(trainer.objective.count, batches))
    trainer.close()
    return record, batches, after, checkpoint_path(folder.checkpoints, 1)


def hold_to_transformers(report, source):
    plan, folder = report.plan, RunFolder(report.plan.config.run.dir).path
    record, batches, after, checkpoint = train_one_step(plan)
    is_causal = type(AutoConfig.from_pretrained(source)) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    plain = AutoModelForCausalLM.from_pretrained(source, **options) if is_causal else load(source)
    assert plan.shape.parameters == plain.num_parameters(), "the count of parameters differs"
    loss = mean_loss(plain, batches)
    assert_close(record["loss"], loss.item(), LOSS_TOLERANCE, "the first loss")
    assert abs(after - record["loss"]) > 5 * LOSS_TOLERANCE * after, "the step changed too little to tell"
    if not plan.config.lora.rank:
        with torch.device("meta"):  # loading thaws what the family freezes, such as Marian's sinusoids
            for name, declared in type(plain)(plain.config).named_parameters():
                plain.get_parameter(name).requires_grad_(declared.requires_grad)
        mean_loss(plain, batches).backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0).item()
        assert_close(record["grad_norm"], norm, NORM_TOLERANCE, "the gradient's norm")

    export(plan, [checkpoint], folder / "export", "fp32", False, 1 << 30)
    classes = [json.loads((path / "config.json").read_text())["architectures"] for path in (source, folder / "export")]
    assert classes[0] == classes[1], f"the class became {classes[1]}"
    assert not tensor_names(source) ^ tensor_names(folder / "export"), "the export has other tensor names"
    with torch.no_grad():
        assert_close(after, mean_loss(load(folder / "export"), batches).item(), LOSS_TOLERANCE, "the export's loss")
        if plan.config.lora.rank:
            export(plan, [checkpoint], folder / "adapter", "fp32", True, 1 << 30)
            adapted = PeftModel.from_pretrained(load(source), folder / "adapter")
            adapters = sum(tensor.numel() for name, tensor in adapted.named_parameters() if "lora_" in name)
            assert report.draft.adapter_parameters == adapters, "the count of adapters differs"
            assert_close(after, mean_loss(adapted, batches).item(), LOSS_TOLERANCE, "the adapter's loss")


def check(source, *overrides):
    _CHECKER.forget_facts()
    with patch.object(survey, "ask_transformers", ask_in_this_process):
        return check_and_prepare(_CHECKER, [*short_documents(source.parent), *RUN, f"model.path={source}", *overrides])


def train_family(source):
    """Returns the result and the route, or the cause of a refusal."""
    for name, overrides in (("whole", ["optimizer.lr=0.5"]), ("lora", ["lora.rank=4", "optimizer.lr=3"])):
        report = check(source, f"run.dir={source.parent / name}", *overrides)
        if not report.ok:
            return REFUSED, report.errors[0].message
        hold_to_transformers(report, source)
    return TRAINS, report.plan.route


def try_family(family, folder):
    try:
        source = save_tiny_model(family, folder / "source")
    except Exception as error:
        return NOT_BUILT, first_line(error)[:120]
    try:
        return train_family(source)
    except Exception as error:
        return FAILS, f"{type(error).__name__}: {first_line(error)}"
