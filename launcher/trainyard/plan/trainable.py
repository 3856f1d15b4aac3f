"""Which of a model's own parameters train, by their names. The check and the ranks both ask here."""

from collections.abc import Iterable, Mapping
from itertools import accumulate

from trainyard.config.schema import Config
from trainyard.config.sections.model import Lora
from trainyard.plan.shape import SCORE, names_layer

Aliases = Mapping[str, str]  # for each further name of a tied parameter, its first


def _paths(name: str) -> list[str]:
    """Returns the names of the modules that hold a parameter, outermost first, and then its own."""
    return list(accumulate(name.split("."), lambda path, part: f"{path}.{part}"))


def named_by(targets: Iterable[str], names: Iterable[str], aliases: Aliases) -> set[str]:
    """Returns the parameters that a target names, or that lie in a module which it names."""
    targets = list(targets)
    found = (name for name in (*names, *aliases) if any(_is_named(path, targets) for path in _paths(name)))
    return {aliases.get(name, name) for name in found}


def _is_named(path: str, targets: Iterable[str]) -> bool:
    return any(names_layer(target, path) for target in targets)


def freezes(config: Config) -> bool:
    return config.has_effect("model.freeze") and bool(config.model.freeze or config.model.train_only)


def has_frozen_weights(config: Config) -> bool:
    """Says whether a checkpoint leaves out weights that the run chose not to train."""
    return config.lora.rank > 0 or freezes(config) or config.model.sees


def had_frozen_weights(stored: Mapping[str, object]) -> bool:
    """Says the same of an earlier run, from the keys in its Plan."""
    sees = stored.get("model.train_vision") is not None
    return sees or any(map(stored.get, ("lora.rank", "model.freeze", "model.train_only")))


def frozen_names(config: Config, names: Iterable[str], aliases: Aliases) -> set[str]:
    """Returns those that model.freeze and model.train_only keep from training."""
    if not freezes(config):
        return set()
    model, names = config.model, set(names)
    others = names - named_by(model.train_only, names, aliases) if model.train_only else set()
    return others | named_by(model.freeze, names, aliases)


def whole_modules(lora: Lora, names: Iterable[str], aliases: Aliases) -> list[str]:
    """Returns the modules that train beside the adapters: those named, those tied to one, and a score layer."""
    modules = set()
    for name in (*names, *aliases):
        module = next((path for path in _paths(name)[:-1] if _is_named(path, lora.modules)), None)
        if module or name == SCORE:
            modules.add(module or name.rpartition(".")[0])
    for tied in aliases.items():
        if any(lies_in(name, modules) for name in tied):
            modules |= {name.rpartition(".")[0] for name in tied if not lies_in(name, modules)}
    return sorted(modules)


def lies_in(name: str, modules: Iterable[str]) -> bool:
    return f"{name}.".startswith(tuple(f"{module}." for module in modules))
