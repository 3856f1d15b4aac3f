"""Translates number formats and loss scaling."""

from trainyard.errors import Refused
from trainyard.importer.deepspeed.translation import Translation, is_auto
from trainyard.importer.result import Outcome

_FORMATS = {"float16": "fp16", "half": "fp16", "bfloat16": "bf16", "float32": "fp32", "float": "fp32"}
_SCALE = "precision.loss_scale."
# DeepSpeed's key, ours, and DeepSpeed's default.
_DYNAMIC = (
    ("fp16.loss_scale_window", _SCALE + "window", 1000),
    ("fp16.hysteresis", _SCALE + "hysteresis", 2),
    ("fp16.min_loss_scale", _SCALE + "minimum", 1),
)


def translate(file: Translation) -> None:
    blocks = ("fp16", "bf16", "torch_autocast", "amp")
    switches = {block: file.read(f"{block}.enabled", bool, "precision") for block in blocks}
    enabled = [block for block in blocks if switches[block]]
    if {"fp16", "bf16"} <= set(enabled):
        raise Refused(f"{file.path}: fp16 and bf16 are both enabled. Turn one of them off.")
    for block in blocks:
        if switches[block] is False:
            file.dismiss(block, Outcome.UNNEEDED, f"{block} is off")
    dtype = _choose(file, enabled[0]) if enabled else "fp32"
    if not enabled and not any(is_auto(file.source.get(f"{block}.enabled")) for block in blocks):
        file.groups["precision"] = "fp32"
        file.remark("precision", Outcome.ASSUMED, "precision=fp32, as the file turns no half precision on")
    if enabled[:1] == ["fp16"]:
        _loss_scale(file)
    elif is_auto(file.source.get("fp16.enabled")) and not enabled:
        file.dismiss("fp16", Outcome.DROPPED, f"it counts only with precision=fp16. Then see {_SCALE}*")
    elif file.is_absent("fp16.enabled") or enabled:
        file.dismiss("fp16", Outcome.UNNEEDED, "fp16 is off")
    _gradients(file, half_weights=dtype != "fp32" and enabled[0] in ("fp16", "bf16"))


def _format(file: Translation, name: str, ours: str) -> str | None:
    word = (file.read(name, str, ours) or "").lower().removeprefix("torch.")
    return _FORMATS.get(word, word) or None


def _choose(file: Translation, block: str) -> str:
    dtype = block if block in ("fp16", "bf16") else "fp16"
    if block == "torch_autocast":
        named = _format(file, "torch_autocast.dtype", "precision")
        if named in ("fp16", "bf16"):
            dtype = named
            file.remark("torch_autocast.dtype", Outcome.MAPPED, f"precision={dtype}")
    file.write(f"{block}.enabled", "precision", dtype)
    if block == "torch_autocast":
        file.write("torch_autocast.enabled", "precision.level", "O1")
    elif block == "amp":
        file.carry("amp.opt_level", "precision.level", "O1")
    return dtype


def _loss_scale(file: Translation) -> None:
    static = file.read("fp16.loss_scale", float, _SCALE + "dynamic")
    if static:
        file.write("fp16.loss_scale", _SCALE + "dynamic", False)
        file.write("fp16.loss_scale", _SCALE + "initial", static)
        for name in ("fp16.initial_scale_power", *(name for name, _, _ in _DYNAMIC)):
            file.dismiss(name, Outcome.UNNEEDED, "the loss scale is static")
        return
    if static == 0:
        file.remark("fp16.loss_scale", Outcome.MAPPED, f"{_SCALE}dynamic=true")
    power = file.read("fp16.initial_scale_power", int, _SCALE + "initial")
    if power is not None:
        file.write("fp16.initial_scale_power", _SCALE + "initial", 2.0 ** min(power, 1000))
    for name, ours, default in _DYNAMIC:
        file.carry(name, ours, default)


def _gradients(file: Translation, half_weights: bool) -> None:
    """We accumulate and reduce in one format, where DeepSpeed has a key for each."""
    names = ("data_types.grad_accum_dtype", "communication_data_type")
    formats = {name: _format(file, name, "precision.main_grad") for name in names}
    main_grad = "fp32" in formats.values()
    if half_weights and not main_grad:  # as in DeepSpeed
        file.values["precision.main_grad"] = False
    ours = "fp32" if main_grad or not half_weights else file.groups["precision"]
    for name, dtype in formats.items():
        if dtype == "fp32" and half_weights:
            file.write(name, "precision.main_grad", True)
        elif dtype == "fp32" and any(is_auto(file.source.get(f"{block}.enabled")) for block in ("fp16", "bf16")):
            file.remark(name, Outcome.DROPPED, "with half precision, set precision.main_grad=true")
        elif dtype == ours:
            file.remark(name, Outcome.UNNEEDED, f"gradients are in {ours} anyway")
        elif dtype or (main_grad and half_weights and file.is_absent(name)):
            file.remark(name, Outcome.CHANGED, f"gradients are both accumulated and reduced in {ours}")
