"""Composes the config. Hydra chooses and orders the files, and we merge them, keeping each value's origin."""

import warnings
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from hydra import version
from hydra._internal.defaults_list import DefaultsList, create_defaults_list
from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import OmegaConfBaseException

from trainyard.config.hydra_settings import split_defaults
from trainyard.config.list_items import change_in_list
from trainyard.config.overrides import parse_override, parse_text_override
from trainyard.config.schema import KEYS, OPEN_PREFIXES, holds_text
from trainyard.config.settings import COMMAND_LINE, MAX_DEPTH, Origin, Settings, depth_of, flatten
from trainyard.config.tree import BUILT_IN, RECIPES, ConfigTree
from trainyard.config.typed_secrets import refuse_secrets
from trainyard.errors import Refused, did_you_mean, nearest
from trainyard.problems import Problem


def _clear_way(settings: Settings, name: str, value: object) -> None:
    """Inside an open mapping, a value takes the place of a mapping, and a mapping that of a value."""
    if not name.startswith(OPEN_PREFIXES):
        return
    if not isinstance(value, dict):
        settings.remove(name)
    parts = name.split(".")
    for above in (".".join(parts[:end]) for end in range(3, len(parts) + isinstance(value, dict))):
        settings.values.pop(above, None)
        settings.origins.pop(above, None)


class Composer:
    """Composes many lists of overrides, reading each file and each choice of groups once."""

    def __init__(self, config_dirs: Sequence[str | Path] = (), config_name: str = "config") -> None:
        self.tree = ConfigTree([Path(folder).expanduser() for folder in config_dirs], config_name)
        self.now = datetime.now().astimezone()
        self._by_choices: dict[tuple[str, ...], Settings] = {}
        self._is_group: dict[str, bool] = {}
        self._options: dict[tuple[str, str], str | None] = {}

    def compose(self, overrides: Sequence[str]) -> tuple[Settings, list[Problem]]:
        """Returns the settings, and a problem for each unknown option. Raises Refused for what cannot be read."""
        choices: dict[str, str] = {}
        unknown: dict[str, Problem] = {}
        asked: dict[str, str] = {}
        added: dict[str, list[str]] = {}
        changes = []
        for text in overrides:
            override = parse_override(text)
            name = override.key_or_group
            if override.is_sweep_override():
                raise Refused(
                    f"{text} names several values. Run them with `trainyard sweep`, write a list as [a,b], "
                    f"or quote text that holds a comma: \"{name}='a,b'\""
                )
            value = override.value()
            refuse_secrets([(name, value, COMMAND_LINE)])  # also one that a later override replaces
            spelling = value
            if not isinstance(value, str | None) and (name not in KEYS or holds_text(name)):
                spelling = parse_text_override(text).value()
            if isinstance(value, dict) or not self.is_group(name):
                changes.append((name, value, spelling, override.is_delete()))
                continue
            place = override.get_key_element().lstrip("+~")  # with its package
            spelt = list(map(str, spelling if isinstance(spelling, list) else [spelling]))
            if override.is_add() and place in added:  # each adds its own, as one list would
                spelt = list(dict.fromkeys([*added[place], *spelt]))
            for earlier in (unknown, choices, asked, added):
                earlier.pop(place, None)
            if override.is_delete() or value is None:
                choices[place] = f"~{place}"  # takes back a file's choice too
                continue
            asked[place] = ",".join(spelt)
            if override.is_add():
                added[place] = spelt
            options = [self._option(name, option) for option in spelt]
            if None in options:
                unknown[place] = self._unknown_option(name, spelt[options.index(None)])
                continue
            prefix = "+" if override.is_add() and not (BUILT_IN / place).is_dir() else ""
            listed = ",".join(f"'{option}'" for option in options)
            choices[place] = (
                f"{prefix}{place}={listed if len(options) == 1 and not isinstance(value, list) else f'[{listed}]'}"
            )
        settings = self._merged(tuple(choices.values())).copy()
        settings.choices = asked
        for group in choices:  # a choice replaces `precision: bf16` in a file, which is not one
            settings.values.pop(group, None)
            settings.origins.pop(group, None)
        for name, value, spelling, is_delete in changes:
            if change_in_list(settings, name, value, spelling, is_delete):
                continue
            if is_delete:
                settings.remove(name)
            else:
                _clear_way(settings, name, value)
                settings.set(name, value, COMMAND_LINE, spelling)
        from_files = {name: origin for name, origin in settings.origins.items() if origin is not COMMAND_LINE}
        refuse_secrets((name, settings.values[name], origin) for name, origin in from_files.items() if origin.by_user)
        return settings, list(unknown.values())

    def is_group(self, name: str) -> bool:
        if name not in self._is_group:
            is_ours = name.strip("./") == name and not name.startswith("hydra/")
            self._is_group[name] = is_ours and self.tree.group_exists(name)
        return self._is_group[name]

    def _option(self, group: str, asked: str) -> str | None:
        if (group, asked) not in self._options:
            self._options[group, asked] = self._find_option(group, asked)
        return self._options[group, asked]

    def _find_option(self, group: str, asked: str) -> str | None:
        if not asked or {"'", "$", "\\"} & set(asked):
            return None
        for option in (asked, asked.lower()):
            if self.tree.config_exists(f"{group}/{option}"):
                return option
        return None

    def _unknown_option(self, group: str, asked: str) -> Problem:
        options = self.tree.get_group_options(group)
        match = nearest(asked, options)
        return Problem(
            f"The group {group} has no option {asked}.{did_you_mean(asked, options)} "
            f"Its options: {', '.join(options) or 'none'}.",
            fixes=[{group: match}] if match else [],
            keys=(group,),
        )

    def _merged(self, choices: tuple[str, ...]) -> Settings:
        if choices not in self._by_choices:
            settings = Settings(now=self.now)
            for default in self._defaults_list(choices).defaults:
                self._merge_file(settings, default.config_path or "", default.package or "")
            self._by_choices[choices] = settings
        return self._by_choices[choices]

    def _defaults_list(self, choices: tuple[str, ...]) -> DefaultsList:
        if version.VersionBase.instance().getbase() is None:
            version.setbase("1.3")
        self.tree.loads = 0
        parsed = [parse_override(choice) for choice in choices if not choice.startswith("~")]
        if removed := [choice for choice in choices if choice.startswith("~")]:
            # Hydra refuses to remove a group that no file chooses, and the result is the same.
            kept = self._defaults_list(tuple(choice for choice in choices if choice not in removed))
            chosen = {key for key, option in kept.overrides.known_choices.items() if option}
            listed = {(one.config_path or "").rpartition("/")[0] for one in kept.defaults if not one.override_key}
            removed = [choice for choice in removed if choice[1:] in chosen or choice[1:].partition("@")[0] in listed]
            parsed += map(parse_override, removed)
        try:
            with warnings.catch_warnings(action="ignore"):
                return create_defaults_list(self.tree, self.tree.primary, parsed, False, skip_missing=False)
        except MissingConfigException as error:
            group, _, asked = (error.missing_cfg_file or "").rpartition("/")
            options = self.tree.get_group_options(group)
            where = str(error).split(":")[0] + ": there" if str(error).startswith("In ") else "There"
            raise Refused(
                f"{where} is no config {error.missing_cfg_file}.{did_you_mean(asked, options)} "
                f"Looked in: {', '.join(map(str, self.tree.folders))}"
            ) from error
        except (HydraException, OmegaConfBaseException, ValueError, AssertionError) as error:
            primary = self.tree.find(self.tree.primary)
            raise Refused(f"The defaults list of {primary} cannot be used: {error}") from error
        except RecursionError as error:
            raise Refused("The defaults lists include each other in a circle. Remove one entry.") from error

    def _merge_file(self, settings: Settings, config_path: str, package: str) -> None:
        path = self.tree.find(config_path)
        assert path is not None
        file = self.tree.read(path)
        ours = path.is_relative_to(BUILT_IN)
        shown = f"conf/{path.relative_to(BUILT_IN)}" if ours else str(path)
        by_user = not ours or config_path.startswith(RECIPES + "/")
        seen, spellings = set(), dict(flatten(file.as_typed))
        for position, (group, option) in split_defaults(config_path, file.content.get("defaults", []))[1].items():
            line = next(line for name, line in file.lines.items() if name.startswith(f"defaults.{position}."))
            settings.set(group, option, Origin(f"{shown}:{line}"))
        for name, value in flatten(file.content):
            origin = Origin(f"{shown}:{file.lines.get(name, 1)}", by_user)
            if name in seen:
                raise Refused(f"{origin}: {name} is set twice, once with dots and once nested. Keep one of them.")
            seen.add(name)
            if name != "defaults":
                # Not Settings.set: a heading with nothing under it must not wipe a preset's keys.
                key = f"{package}.{name}" if package else name
                if depth_of(key, value) > MAX_DEPTH:
                    raise Refused(f"{origin}: {key[:60]}... is nested more than {MAX_DEPTH} levels deep. Shorten it.")
                _clear_way(settings, key, value)
                settings.values[key], settings.origins[key], settings.spellings[key] = value, origin, spellings[name]
                if not by_user:
                    settings.presets[key] = value
