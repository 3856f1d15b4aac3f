"""Translates clipping, the optimizer and the schedule."""

from trainyard.importer.deepspeed.translation import Translation, is_auto
from trainyard.importer.result import Outcome

_OPTIMIZER, _SCHEDULE = "optimizer.params.", "scheduler.params."
_OPTIMIZERS = {"adam": "adamw", "adamw": "adamw", "fusedadam": "adamw", "lion": "lion", "muon": "muon", "sgd": "sgd"}
_SCHEDULES = {"warmuplr": "constant", "warmupdecaylr": "linear", "warmupcosinelr": "cosine"}
DEFAULT_RATE = 0.001  # of DeepSpeed's optimizers, and the peak of WarmupDecayLR


def translate(file: Translation) -> None:
    _clipping(file)
    _optimizer(file)
    _schedule(file)


def _clipping(file: Translation) -> None:
    name, old_name = "gradient_clipping", _OPTIMIZER + "max_grad_norm"
    if file.is_absent(name) and not file.is_absent(old_name):
        name = old_name
    else:
        file.dismiss(old_name, Outcome.DROPPED, "DeepSpeed refuses it today, and gradient_clipping decides")
    if file.is_absent(name):
        message = "clipping.max_norm=1, as DeepSpeed does today. Older releases did not clip: for that, clipping=none"
        file.values["clipping.max_norm"] = 1.0
        file.remark(name, Outcome.ASSUMED, message)
        return
    limit = file.read(name, float, "clipping.max_norm")
    if limit:
        file.write(name, "clipping.max_norm", limit)
    elif limit is not None:
        file.write(name, "clipping", "none")


def _optimizer(file: Translation) -> None:
    named = file.read("optimizer.type", str, "optimizer")
    if named is None:
        if file.is_absent("optimizer.type"):
            file.remark("optimizer", Outcome.ASSUMED, "your script built it. This is adamw: set optimizer.lr")
        return
    kind = _OPTIMIZERS.get(named.lower(), "adamw")
    if kind == "muon":
        file.groups["optimizer"] = kind
        message = "optimizer=muon scales its step to the size of AdamW's, so tune the rate again"
        file.remark("optimizer.type", Outcome.CHANGED, message)
        file.carry(_OPTIMIZER + "momentum", "optimizer.momentum")
    elif named.lower() in _OPTIMIZERS:
        file.write("optimizer.type", "optimizer", kind)
    else:
        file.remark("optimizer.type", Outcome.CHANGED, f"there is no {named}. This is adamw, so tune the rate again")
    file.carry(_OPTIMIZER + "lr", "optimizer.lr", DEFAULT_RATE)
    by_torch = file.read(_OPTIMIZER + "torch_adam", bool, "optimizer.fused")
    if by_torch is not None:
        file.remark(_OPTIMIZER + "torch_adam", Outcome.UNNEEDED, "our step computes what torch's does")
    decoupled = file.read(_OPTIMIZER + "adam_w_mode", bool, "optimizer") is not False or named.lower() == "adamw"
    decay = file.carry(_OPTIMIZER + "weight_decay", "optimizer.weight_decay", 0.01 if by_torch and decoupled else 0)
    if decay:
        file.remark(_OPTIMIZER + "weight_decay", Outcome.CHANGED, "biases and norm gains are not decayed here")
    if decay and not decoupled:
        file.remark(_OPTIMIZER + "adam_w_mode", Outcome.CHANGED, "the decay is decoupled here, not an L2 penalty")
    file.dismiss(_OPTIMIZER + "adam_w_mode", Outcome.UNNEEDED, "adamw does the same")
    if kind == "sgd":
        file.carry(_OPTIMIZER + "momentum", "optimizer.momentum")
    else:
        file.carry(_OPTIMIZER + "betas", "optimizer.betas", (0.9, 0.999))
    if kind in ("adamw", "muon"):
        file.carry(_OPTIMIZER + "eps", "optimizer.eps")
        if file.source.get(_OPTIMIZER + "bias_correction") is True:
            file.remark(_OPTIMIZER + "bias_correction", Outcome.UNNEEDED, "adamw does the same")
        file.dismiss(_OPTIMIZER + "bias_correction", Outcome.CHANGED, "adamw always corrects the bias")
    file.dismiss("optimizer.params", Outcome.CHANGED, f"{kind} has no such setting here")


def _schedule(file: Translation) -> None:
    named = file.read("scheduler.type", str, "schedule")
    if named is None and not file.is_absent("scheduler.type"):
        return
    if named is None and file.is_absent("optimizer.type"):
        file.remark("scheduler", Outcome.ASSUMED, "your script decided it. This is cosine, with 5% of warm-up")
    elif named is None:
        file.groups["schedule"], file.values["schedule.warmup_steps"] = "constant", 0
        file.remark("scheduler", Outcome.ASSUMED, "a constant rate. If your script had a schedule, choose it")
    elif kind := _SCHEDULES.get(named.lower()):
        file.write("scheduler.type", "schedule", kind)
        _warmup_schedule(file, kind)
    else:
        file.groups["schedule"], file.values["schedule.warmup_steps"] = "constant", 0
        file.remark("scheduler.type", Outcome.CHANGED, f"there is no {named}. The rate stays at optimizer.lr")
        file.dismiss("scheduler.params", Outcome.DROPPED, f"it belongs to {named}")


def _warmup_schedule(file: Translation, kind: str) -> None:
    warmup = file.carry(_SCHEDULE + "warmup_num_steps", "schedule.warmup_steps", 1000)
    steps = file.carry(_SCHEDULE + "total_num_steps", "train.steps")
    if warmup and not steps:
        file.remark("train.steps", Outcome.ASSUMED, f"the file gives no length. Set train.steps to {warmup} or more")
    shape = _SCHEDULE + "warmup_type"
    if str(file.source.get(shape)).lower() == "linear":
        file.remark(shape, Outcome.UNNEEDED, "the warm-up is linear anyway")
    else:
        file.remark(shape, Outcome.CHANGED, "DeepSpeed's warm-up is logarithmic, and ours is linear")
    if kind == "cosine":
        file.carry(_SCHEDULE + "cos_min_ratio", "schedule.final_fraction", 0.0001)
    else:
        _peak(file, DEFAULT_RATE if kind == "linear" else None)
    start = _SCHEDULE + ("warmup_min_ratio" if kind == "cosine" else "warmup_min_lr")
    floor = None if is_auto(file.source.get(start)) else file.read(start, float, "schedule.final_fraction")  # auto is 0
    if kind == "linear":  # it decays to where it started
        peak = file.values.get("optimizer.lr")
        file.write(start, "schedule.final_fraction", floor / peak if floor and peak else 0)
    if floor:
        file.remark(start, Outcome.CHANGED, "the warm-up starts from 0 here")
    file.dismiss(start, Outcome.UNNEEDED, "the warm-up starts from 0 anyway")


def _peak(file: Translation, default: float | None) -> None:
    """The scheduler's peak replaces the optimizer's rate, even where it is only a default."""
    name, rate = _SCHEDULE + "warmup_max_lr", file.values.get("optimizer.lr")
    peak = file.carry(name, "optimizer.lr", default)
    if peak and rate and peak != rate and not file.is_absent(_OPTIMIZER + "lr"):
        message = (
            f"the two rates differ. DeepSpeed trained at the scheduler's {peak:g}, not at {rate:g}, and so does this"
        )
        file.remark(_OPTIMIZER + "lr", Outcome.CHANGED, message)
