"""What a run or sweep means if it was stored before Trainyard chose unset keys, when those had fixed defaults."""

from typing import Any, get_args

from trainyard.config.sections.data import Missing

# The values of the keys that such a Plan may lack.
FIXED_DEFAULTS: dict[str, Any] = {
    "data.overlong": "cut",
    "data.keep_tail": False,
    "data.allow_missing": list(get_args(Missing)),
    "data.split_turns": False,
    "data.isolate_held_out": False,
}
# The lengths that the options of the group `data` used to set.
FIXED_SEQ_LEN = {"chat": 512, "preference": 1024}


def migrated_plan(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of a plan.json as it would be written today."""
    if "chosen" in stored:
        return stored
    stored = stored | {"roles_by_shape": True}
    config = FIXED_DEFAULTS | stored["config"]
    return stored | {"config": config, "learning": FIXED_DEFAULTS | stored["learning"], "chosen": {}}


def as_in_cache_names(data_keys: str) -> str:
    """Leaves out the newer keys where they prepare as before, so that a stored run finds its tokens."""
    for newer in (", overlong='cut', keep_tail=False, allow_missing=()", ", fields={}", ", isolate_held_out=False"):
        data_keys = data_keys.replace(newer, "")
    return data_keys
