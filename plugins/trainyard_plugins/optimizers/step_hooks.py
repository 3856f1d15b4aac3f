"""Skips torch's wrapper around `Optimizer.step` while it has nothing to do.

The wrapper runs hooks and opens a profiler range. With cold caches, as after a backward pass, that costs
about a tenth of the update of a million parameters.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.optim import Optimizer

Step = TypeVar("Step", bound=Callable[..., Any])


def wrapped_only_when_observed(step: Step) -> Step:
    wrapped = Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def choose(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return (wrapped if _is_observed(optimizer) else step)(optimizer, *args, **kwargs)

    vars(choose)["hooked"] = True  # tells torch not to wrap it again
    return cast(Step, choose)


def _is_observed(optimizer: Any) -> bool:
    module = sys.modules[Optimizer.__module__]
    try:
        return bool(
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or module._global_optimizer_pre_hooks
            or module._global_optimizer_post_hooks
            or torch.autograd._profiler_enabled()
        )
    except AttributeError:  # these names are private; if torch changes them, always use its wrapper
        return True
