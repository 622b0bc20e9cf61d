"""`runner describe`."""

import argparse
import os
import re

from runner.cli._reporting import is_stdout, require_writable, write_result
from runner.config.diagnostics import printable
from runner.describe import KINDS, describe_class, describe_experiment, describe_parts, reference
from runner.errors import RunnerError


def execute(options: argparse.Namespace) -> int:
    subject = options.subject
    if subject is not None and _is_experiment(subject):
        _describe_experiment(options)
    elif options.picture or options.set or options.var or options.variant or options.strict:
        raise RunnerError("--picture, --set, --var, --variant and --strict go with an INI or a run")
    elif subject is None or subject in KINDS:
        _show(reference() if options.markdown else describe_parts(subject))
    else:
        _show(describe_class(subject))
    return 0


def _is_experiment(subject: str) -> bool:
    """A folder called `main` is not hidden by the section: it can be written `./main`."""
    is_name = re.fullmatch(r"\w+(\.\w+)*", subject) and not subject.lower().endswith(".ini")
    return not is_name or (subject not in ("main", *KINDS) and os.path.exists(subject))  # noqa: PTH110


def _describe_experiment(options: argparse.Namespace) -> None:
    require_writable(options.picture, [options.subject])
    if options.picture and not (is_stdout(options.picture) or options.picture.endswith(".svg")):
        raise RunnerError(f"the picture is SVG, so '{options.picture}' must end in .svg")
    described = describe_experiment(
        options.subject,
        options.set,
        variables=options.var,
        variants=options.variant,
        strict=options.strict,
    )
    if not is_stdout(options.picture):
        # As comments, so that the whole is still an INI file.
        tree = "".join(f"; {line}\n" for line in described.tree.splitlines())
        _show(f"{described.configuration}\n{tree}")
    if options.picture:
        write_result(options.picture, described.svg)


def _show(text: str) -> None:
    print("\n".join(map(printable, text.split("\n"))), end="")
