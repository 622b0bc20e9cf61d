"""From a dotted name to the object that it names."""

import difflib
import pkgutil
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any

from runner.compat.names import OLD_NAMES, REFUSED_NAMES
from runner.config._origins import summarize, users_frames
from runner.config._user_modules import UserModules
from runner.errors import Diagnostic, did_you_mean

_PREFIXES = ("neuralmonkey", "runner")
# Nothing in these is meant for an INI file, so they are not imported in search of a spelling.
_MACHINERY = {"arguments", "checking", "cli", "compat", "config", "errors", "experiment"}
_MACHINERY |= {"describe", "export", "feeding", "graph", "report", "server", "sweep"}


class BadName(Exception):
    """`diagnostic` has no place yet. `meaningless` means that it may not be a name at all."""

    def __init__(self, diagnostic: Diagnostic, *, meaningless: bool = False) -> None:
        self.diagnostic = diagnostic
        self.meaningless = meaningless


class _Missing(Exception):
    """The piece at `position` is not in `holder`."""

    def __init__(self, position: int, holder: object = None) -> None:
        self.position = position
        self.holder = holder


class Names:
    """Resolves each name once."""

    def __init__(self, modules: UserModules) -> None:
        self._modules = modules
        self._known: dict[str, Any] = {}

    def resolve(self, name: str) -> Any:
        if name not in self._known:
            try:
                self._known[name] = self._find(name)
            except BadName as error:
                self._known[name] = error
            except (Exception, SystemExit) as error:
                message = f"importing '{name}' failed: {summarize(error)}"
                failure = Diagnostic(message, notes=users_frames(error), cause=error)
                self._known[name] = BadName(failure)
        found = self._known[name]
        if isinstance(found, BadName):
            raise found.with_traceback(None)
        return found

    def _find(self, written: str) -> Any:
        first, _, rest = written.partition(".")
        name = rest if first in _PREFIXES else written
        pieces = name.split(".")
        if name in REFUSED_NAMES:
            hint = REFUSED_NAMES[name]
            raise BadName(Diagnostic(f"'{written}' is not supported", hint=hint))
        if name in OLD_NAMES:
            with suppress(_Missing):
                return _walk(["runner", *OLD_NAMES[name].split(".")])
            message = f"'{written}' stands for '{OLD_NAMES[name]}', which does not exist"
            raise BadName(Diagnostic(message))
        if pieces[0] == "tf":
            offered = [old for old in OLD_NAMES if old.startswith("tf.")]
            hint = _nearest(name, offered) or "name PyTorch's counterpart, such as torch.optim.Adam"
            message = f"'{written}' is a TensorFlow name, and experiments run on PyTorch"
            raise BadName(Diagnostic(message, hint=hint))
        with suppress(_Missing):
            return _walk(["runner", *pieces], public_only=True)
        try:
            if first in _PREFIXES:
                raise _Missing(0)
            with self._modules.importing_from(first):
                return _walk(pieces)
        except _Missing as missing:
            raise self._unknown(written, pieces, missing) from None

    def _unknown(self, written: str, pieces: list[str], missing: _Missing) -> BadName:
        name, message = ".".join(pieces), f"unknown name '{written}'"
        before, piece = pieces[: missing.position], pieces[missing.position]
        hint = None
        if before:
            message += f": '{'.'.join(before)}' has no '{piece}'"
        siblings = _members(missing.holder) if before else self._modules.names()
        for near in difflib.get_close_matches(piece, siblings, n=1, cutoff=0.75):
            hint = f"did you mean '{'.'.join([*before, near, *pieces[missing.position + 1 :]])}'?"
        own = self._modules.file_of(pieces[0])
        if own and missing.position == 1 and getattr(missing.holder, "__file__", None) != own:
            hint = f"another module named '{pieces[0]}' hides {own}; rename your file"
        hint = hint or _nearest(name, [*built_in_names(), *OLD_NAMES])
        if hint is None and pieces[0] in ("nn", "optim"):
            hint = f"PyTorch's names start with 'torch.', as in 'torch.{name}'"
        meaningless = hint is None
        if meaningless and not before:
            hint = (
                f"it is not built in, and no module '{piece}' is installed, beside the INI file "
                "or in the working directory"
            )
        return BadName(Diagnostic(message, hint=hint), meaningless=meaningless)


def _walk(pieces: list[str], *, public_only: bool = False) -> Any:
    found: Any = _import(pieces[0])
    if found is None:
        raise _Missing(0)
    for position, piece in enumerate(pieces[1:], 1):
        if public_only and piece.startswith("_"):
            raise _Missing(position, found)
        is_module = isinstance(found, ModuleType)
        exported = not (public_only and is_module) or piece in _members(found)
        is_last = position == len(pieces) - 1
        submodule = None
        if is_module and hasattr(found, "__path__") and not (is_last and hasattr(found, piece)):
            submodule = _import(f"{found.__name__}.{piece}")
        if submodule is None and not (exported and hasattr(found, piece)):
            raise _Missing(position, found)
        found = submodule or getattr(found, piece)
    if public_only and isinstance(found, ModuleType):
        raise _Missing(len(pieces) - 1)
    return found


def _import(module: str) -> ModuleType | None:
    """None if the module does not exist. A module that it imports in turn must exist."""
    if not all(piece.isidentifier() for piece in module.split(".")):
        return None
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        return None


def _members(holder: object) -> list[str]:
    module = getattr(holder, "__name__", "")
    if isinstance(holder, ModuleType) and module.startswith("runner") and "__all__" in vars(holder):
        return list(holder.__all__)
    return [name for name in dir(holder) if not name.startswith("_")]


def built_in_names() -> list[str]:
    names = []
    for module in pkgutil.iter_modules(import_module("runner").__path__):
        if not module.name.startswith("_") and module.name not in _MACHINERY:
            # One that needs a missing extra is not worth suggesting.
            with suppress(ImportError):
                members = _members(import_module(f"runner.{module.name}"))
                names += [f"{module.name}.{member}" for member in members]
    return names


def _nearest(name: str, candidates: list[str]) -> str | None:
    """A long shared path says little, so the last piece must be near as well."""
    module, _, last = name.rpartition(".")

    def near(one: str, other: str, cutoff: float) -> bool:
        return bool(difflib.get_close_matches(one.lower(), [other.lower()], cutoff=cutoff))

    plausible = []
    for candidate in candidates:
        its_module, _, its_last = candidate.rpartition(".")
        cutoff = 0.6 if near(module, its_module, 0.8) else 0.85
        if near(last, its_last, cutoff):
            plausible.append(candidate)
    fallback = f"did you mean '{plausible[0]}'?" if plausible else None
    return did_you_mean(name, plausible) or fallback
