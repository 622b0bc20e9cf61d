"""Models that cannot fit, refused before the system kills the process without a word."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from runner.errors import Problem, Setting, SettingError
from runner.experiment._plan import Plan

_HINT = "is one of its sizes a slip?"


def memory_of(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@contextmanager
def bounded_parameters() -> Iterator[None]:
    """Stop the constructor whose weights fill the machine's memory."""
    seen: dict[int, int] = {}
    total, limit = 0, 0.8 * memory_of(torch.device("cpu"))

    def count(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        nonlocal total
        lazy = isinstance(parameter, nn.UninitializedParameter)
        if (
            parameter is not None
            and not lazy
            and not parameter.is_meta
            and id(parameter) not in seen
        ):
            total += seen.setdefault(id(parameter), parameter.nbytes)
            if total > limit:
                total = 0  # The failed part's weights are about to be freed.
                raise SettingError("this part's weights do not fit in memory", hint=_HINT)

    with nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def memory_problems(plan: Plan) -> Iterator[Problem]:
    """A lower bound: weights, blessing's copy of them, gradients, and Adam's two moments."""
    graph = plan.model.graph
    needed = sum(each.nbytes * (2 + each.requires_grad) for each in graph.parameters())
    for trainer, parameters in plan.parameters.items():
        kind = torch.optim.Adam if trainer.optimizer is None else trainer.optimizer.function
        if kind in (torch.optim.Adam, torch.optim.AdamW):
            needed += 2 * sum(each.nbytes for each in parameters.values())
    available = memory_of(plan.model.hardware.device)
    if needed > 0.9 * available:
        largest = max(graph.parts, key=lambda part: sum(each.nbytes for each in part.parameters()))
        message = (
            f"training needs {needed / 2**30:.1f} GiB before any batch, and the device has "
            f"{available / 2**30:.1f}; the largest part is '{largest.name}'"
        )
        yield Problem(message, Setting(largest), _HINT)
