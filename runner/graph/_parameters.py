"""The options of parts that concern parameters: names, initializers and sharing."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

import torch

from runner.compat.names import OLD_PARAMETERS
from runner.errors import Problem, Setting, did_you_mean
from runner.graph._part import Part


def fits(path: str, pattern: str) -> bool:
    """The one rule for patterns: a shell's wildcards, and a module's path covers all below it."""
    return fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*")


def addressed(parts: Sequence[Part], pattern: str) -> set[int]:
    """The `id` of each parameter that a pattern names as `part.path`.

    A shared parameter answers to all its names, and a part covers those that it built for itself.
    """
    found = set()
    for part in parts:
        owner: Part | None = part
        while owner is not None:
            paths = part.named_parameters(owner.name, remove_duplicate=False)
            found |= {id(parameter) for path, parameter in paths if fits(path, pattern)}
            owner = owner.built_by
    return found


def name_apart(parts: Sequence[Part]) -> Iterator[Problem]:
    """Number the parts that have no name, and refuse two with parameters that have the same."""
    named: dict[str, Part] = {}
    for part in parts:
        if part._name is None and part.name in named:
            part.name = f"{part.name}_{len(named)}"
        other = named.setdefault(part.name, part)
        if other is not part and part.reuse is None and part.state_dict() and other.state_dict():
            yield Problem(
                f"two parts are named '{part.name}', so a checkpoint could not tell them apart",
                Setting(part, "name"),
                "give one of them another name; to share their parameters, use reuse",
                (Setting(other, "name", remark="the other one is here"),),
            )


def initialise(part: Part) -> Iterator[Problem]:
    parameters = dict(part.named_parameters(remove_duplicate=False))
    for index, (written, initializer) in enumerate(part.initializers):
        pattern = OLD_PARAMETERS.get(written, written)
        matches = dict.fromkeys(value for path, value in parameters.items() if fits(path, pattern))
        if not matches:
            yield Problem(
                f"'{part.name}' has no parameter '{written}'",
                Setting(part, "initializers", (index, 0)),
                did_you_mean(written, parameters) or f"it has: {', '.join(parameters) or 'none'}",
            )
        for parameter in matches:
            try:
                with torch.no_grad():
                    initializer(parameter)
            except (ValueError, RuntimeError, TypeError) as error:
                yield Problem(
                    f"cannot initialise '{written}' of shape {list(parameter.shape)}: {error}",
                    Setting(part, "initializers", (index, 1)),
                )
                break


def share(part: Part) -> Iterator[Problem]:
    if part.reuse is None:
        return
    own, theirs = part.state_dict(keep_vars=True), part.reuse.state_dict(keep_vars=True)
    for path, tensor in own.items():
        if path not in theirs or theirs[path].shape != tensor.shape:
            found = f"shape {list(theirs[path].shape)}" if path in theirs else "no such parameter"
            yield Problem(
                f"'{part.name}' cannot reuse '{part.reuse.name}': it needs '{path}' of shape "
                f"{list(tensor.shape)}, and '{part.reuse.name}' has {found}",
                Setting(part, "reuse"),
                related=(Setting(part.reuse, remark="the reused part is here"),),
            )
            return
    for path in own:
        module, _, attribute = path.rpartition(".")
        setattr(part.get_submodule(module), attribute, theirs[path])
