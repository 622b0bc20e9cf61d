"""The built-in parts as a list, as sections to paste, and as the reference of the docs."""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, get_origin

from runner.config._names import BadName, Names, built_in_names
from runner.config._user_modules import UserModules
from runner.describe._documented import Argument, Documented, documented, written
from runner.errors import RunnerError
from runner.experiment._settings import Main

_WIDTH = 100
# In the order in which an INI file is usually written.
KINDS = ["dataset", "readers", "processors", "writers", "vocabulary", "encoders", "attention"]
KINDS += ["decoders", "trainers", "schedules", "runners", "evaluators"]
# Public for those who write Python, and of no use in an INI file.
_NOT_PARTS = """dataset.unopened readers.read_lines readers.read_text
decoders.BaseDecoder decoders.TextDecoder"""
_PREFACE = """\
# Reference

All that is built in, as `runner describe NAME` gives it. `make reference` writes this page from the
code. An argument without a default is needed.
"""


def describe_parts(kind: str | None = None) -> str:
    """Each built-in name with its first sentence, by kind; or those of one, such as "encoders"."""
    if kind is not None and kind not in KINDS:
        raise RunnerError(f"'{kind}' is no kind of part", f"they are {', '.join(KINDS)}")
    lines = []
    for name, summary, parts, ready in _by_kind([kind] if kind else KINDS):
        width = max(len(each.name) for each in parts)
        lines += [f"{name}: {summary}"]
        lines += [f"  {each.name:{width}}  {each.summary}" for each in parts]
        lines += _wrapped(f"Ready to use, with no section: {', '.join(ready)}", "  ") * bool(ready)
        lines.append("")
    return "\n".join([*lines, "`runner describe NAME` gives the section of one, or of `main`.\n"])


def describe_class(subject: str | Callable[..., Any]) -> str:
    """A section to paste, with each argument's type, default and meaning.

    Args:
        subject: A class or function; its name, as an INI file would have it; or "main".
    """
    modules = UserModules([Path.cwd()])
    with modules.active():
        if subject == "main":
            return _section("main", [], documented("main", Main))
        name = subject if isinstance(subject, str) else _name_of(subject)
        try:
            found = Names(modules).resolve(subject) if isinstance(subject, str) else subject
        except BadName as error:
            raise RunnerError([error.diagnostic]) from None
        if inspect.ismodule(found) or not callable(found):
            raise RunnerError(f"'{name}' is not a class or a function")
        if not _is_built_by_section(found):
            made = documented(name, found if inspect.isfunction(found) else type(found))
            use = f"{name} is ready to use, with no section. {made.summary}"
            return "".join(f"{line}\n" for line in _wrapped(use, "; "))
        title = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name.split(".")[-1])
        return _section(title.lower(), [f"class={name}"], documented(name, found))


def reference() -> str:
    """All built-in parts, as Markdown."""
    lines = [_PREFACE, "## `[main]`", "", *_table(documented("main", Main).arguments)]
    for kind, summary, parts, ready in _by_kind(KINDS):
        lines += [f"## {kind}", "", summary, ""]
        lines += [f"Ready to use: {', '.join(f'`{name}`' for name in ready)}.", ""] * bool(ready)
        shared: dict[str, dict[str, Argument]] = {}
        for part in parts:
            lines += [f"### `{part.name}`", "", part.text.replace("\n", "\n\n"), ""]
            lines += _table([each for each in part.arguments if not each.shared_by])
            for each in part.arguments:
                if each.shared_by:
                    shared.setdefault(each.shared_by, {})[each.name] = each
        for owner, arguments in shared.items():
            lines += [f"### Options of each `{owner}` in {kind}", ""]
            lines += _table(list(arguments.values()))
    return "\n".join(lines)


def _by_kind(kinds: list[str]) -> Iterator[tuple[str, str, list[Documented], list[str]]]:
    names = [name for name in built_in_names() if name not in _NOT_PARTS.split()]
    for kind in kinds:
        module = import_module(f"runner.{kind}")
        parts, ready = [], []
        for name in (each for each in names if each.startswith(f"{kind}.")):
            found = getattr(module, name.partition(".")[2])
            if (inspect.isfunction(found) and _is_built_by_section(found)) or _is_concrete(found):
                parts.append(documented(name, found))
            elif callable(found) and not isinstance(found, type) and not get_origin(found):
                ready.append(name)
        yield kind, (module.__doc__ or "").splitlines()[0], parts, ready


def _is_concrete(found: Any) -> bool:
    """Records of values, protocols and classes that are only there to be subclassed are not."""
    if not isinstance(found, type) or issubclass(found, tuple) or vars(found).get("_is_protocol"):
        return False
    methods = inspect.getmembers(found, inspect.isfunction)
    own = (method for _, method in methods if method.__module__.startswith("runner."))
    return not any(method.__code__.co_names == ("NotImplementedError",) for method in own)


def _is_built_by_section(found: Any) -> bool:
    """Our processors that are functions of text are subject where they are used."""
    if inspect.isfunction(found) and found.__module__.startswith("runner.processors."):
        return not {"sentence", "sentences"} & inspect.signature(found).parameters.keys()
    return isinstance(found, type) or inspect.isroutine(inspect.unwrap(found))


def _name_of(function: Callable[..., Any]) -> str:
    return written(function) or getattr(function, "__name__", type(function).__name__)


def _section(title: str, first: list[str], part: Documented) -> str:
    lines = [line for text in part.text.splitlines() for line in _wrapped(text, "; ")]
    lines += [f"[{title}]", *first]
    for each in sorted(part.arguments, key=lambda each: not each.required):
        lines.append(f"{'' if each.required else '; '}{each.name}={each.example}")
        lines += _wrapped(f"{each.meaning} ({each.kind})".strip(), ";     ")
    return "".join(f"{line}\n" for line in lines)


def _table(arguments: list[Argument]) -> list[str]:
    rows = [[f"`{each.name}`", each.kind, _default(each), each.meaning] for each in arguments]
    lines = ("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)
    heading = ["| Argument | Type | Default | Meaning |", "|---|---|---|---|"]
    return [*heading, *lines, ""] if rows else []


def _default(argument: Argument) -> str:
    if argument.required:
        return ""
    return f"`{argument.example}`" if argument.example else "optional"


def _wrapped(text: str, prefix: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent=prefix, subsequent_indent=prefix)
