"""`runner sweep`."""

import argparse
import re
import sys
from collections.abc import Iterator, Mapping

from runner.cli._reporting import show_diagnostics
from runner.config.diagnostics import printable
from runner.config.printing import format_value
from runner.config.reading import quote_if_text
from runner.report import compare
from runner.sweep import Sweep


def execute(options: argparse.Namespace) -> int:
    sweep = Sweep(
        options.ini,
        [*options.set, *(f"sweep.{key}={text}" for key, text in _keys(options))],
        variables=options.var,
        variants=options.variant,
        strict=options.strict,
    )
    if options.check:
        show_diagnostics(sweep.check())
        print(printable(f"the sweep of {options.ini} is ready to train"))
        return 0
    trials = sweep.run(options.resume)
    failed = [each for each in trials if each.state == "failed"]
    if len(failed) < len(trials):
        print(compare(sweep.folder), end="", flush=True)
    for each in failed:
        print(printable(f"error: {each.folder.name} failed: {each.error}"), file=sys.stderr)
    return int(bool(failed))


def _keys(options: argparse.Namespace) -> Iterator[tuple[str, str]]:
    """The flags as INI text, so that they are read and checked as the section's own keys are."""
    for key in "trials", "jobs", "output", "cluster":
        if (value := getattr(options, key)) is not None:
            yield key, format_value(value)
    if options.seeds is not None:
        yield "seeds", f"[{options.seeds}]" if "," in options.seeds else options.seeds
    if options.grid:
        yield "grid", _table({name: _list(text) for name, text in options.grid.items()})
    if options.search:
        yield "search", _table({name: _space(text) for name, text in options.search.items()})
    if options.cluster_option:
        yield (
            "cluster_options",
            _table({name: quote_if_text(text) for name, text in options.cluster_option.items()}),
        )


def _space(text: str) -> str:
    return text if re.fullmatch(r"\s*\([^()]*\)\s*", text) else _list(text)


def _list(text: str) -> str:
    is_plain = not re.search(r"""["'\[(]|\{(?!\w+\})""", text)  # Each comma then ends an item.
    return f"[{', '.join(map(quote_if_text, text.split(','))) if is_plain else text}]"


def _table(texts: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{format_value(name)}: {text}" for name, text in texts.items()) + "}"
