"""Which parameters a trainer updates, and at what rates."""

import re
from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial
from typing import Any

from torch import nn

from runner.errors import Setting, SettingError, did_you_mean
from runner.graph import Graph
from runner.graph._walk import parts_of
from runner.trainers._trainers import GenericTrainer

Parameters = dict[str, nn.Parameter]


def trained_parameters(trainer: GenericTrainer, graph: Graph) -> Parameters:
    parts = parts_of(objective.loss for objective in trainer.objectives)
    reached = {id(tensor) for tensor in graph.weights(parts).values()}
    everything = {k: v for k, v in graph.weights().items() if isinstance(v, nn.Parameter)}
    chosen = {k: v for k, v in everything.items() if id(v) in reached and v.requires_grad}
    if trainer.var_scopes is not None:
        in_scope = partial(_in_scope, everything)
        scoped = _matching(trainer, "var_scopes", trainer.var_scopes, everything, in_scope)
        chosen = {name: value for name, value in chosen.items() if name in scoped}
    frozen = _matching(trainer, "freeze", trainer.freeze, everything, graph.parameters_matching)
    chosen = {name: value for name, value in chosen.items() if name not in frozen}
    if not chosen:
        raise SettingError("this trainer has no parameter left to train", Setting(trainer))
    parameter_groups(trainer, chosen, graph)  # A pattern that matches nothing is refused here.
    return chosen


def frozen_norms(trained: Mapping[GenericTrainer, Parameters], graph: Graph) -> list[nn.Module]:
    """The layers with running statistics that are frozen, and that no other trainer trains."""
    everything = {k: v for k, v in graph.weights().items() if isinstance(v, nn.Parameter)}
    frozen: set[str] = set()
    for trainer in trained:
        frozen.update(name for each in trainer.freeze for name in graph.parameters_matching(each))
        if trainer.var_scopes is not None:
            scoped = {name for each in trainer.var_scopes for name in _in_scope(everything, each)}
            frozen |= everything.keys() - scoped
    frozen = frozen.difference(*trained.values())
    ids = {id(everything[name]) for name in frozen}
    return [norm for part in graph.parts for norm in _frozen_norms(part, ids, False)]


def _frozen_norms(module: nn.Module, frozen: set[int], inherited: bool) -> Iterator[nn.Module]:
    """A module without parameters is frozen if the one around it is."""
    own = set(map(id, module.parameters()))
    is_frozen = own <= frozen if own else inherited
    if is_frozen and getattr(module, "track_running_stats", False):
        yield module
    for child in module.children():
        yield from _frozen_norms(child, frozen, is_frozen)


def parameter_groups(
    trainer: GenericTrainer, parameters: Parameters, graph: Graph
) -> list[dict[str, Any]]:
    """The optimizer's groups. That of the default rate is first, if it has any parameter."""
    patterns = [pattern for pattern, _ in trainer.learning_rates]
    matches = _matching(trainer, "learning_rates", patterns, parameters, graph.parameters_matching)
    groups: list[dict[str, Any]] = [{"params": []}]
    groups += [{"params": [], "lr": rate} for _, rate in trainer.learning_rates]
    for name, parameter in parameters.items():
        groups[matches.get(name, -1) + 1]["params"].append(parameter)
    return [group for group in groups if group["params"]]


def _matching(
    trainer: GenericTrainer,
    argument: str,
    patterns: list[str],
    parameters: Parameters,
    select: Callable[[str], Container[str]],
) -> dict[str, int]:
    """For each name that matches, the number of the first pattern that does."""
    found: dict[str, int] = {}
    for index, pattern in enumerate(patterns):
        selected = select(pattern)
        names = [name for name in parameters if name in selected]
        if not names:
            parts = dict.fromkeys(name.partition(".")[0] for name in parameters)
            raise SettingError(
                f"'{pattern}' matches no parameter",
                Setting(trainer, argument, (index,)),
                hint=did_you_mean(pattern, [*parts, *parameters])
                or f"their names begin with {', '.join(parts)}",
            )
        found = dict.fromkeys(names, index) | found
    return found


def _in_scope(parameters: Parameters, scope: str) -> set[str]:
    # TensorFlow's scopes are separated by slashes.
    begins = re.compile(scope).match
    return {name for name in parameters if begins(name) or begins(name.replace(".", "/"))}
