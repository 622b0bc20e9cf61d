"""What commands print: results on stdout, and all else on stderr."""

import json
import re
import sys
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TextIO

from runner.config.diagnostics import printable, render, wants_color
from runner.errors import Diagnostic, RunnerError
from runner.storage import why_unwritable


def show_diagnostics(diagnostics: Iterable[Diagnostic]) -> None:
    for diagnostic in diagnostics:
        print(render(diagnostic, color=wants_color()), file=sys.stderr)


def show_error(error: RunnerError, with_traceback: bool) -> None:
    causes = [diagnostic.cause for diagnostic in error.diagnostics if diagnostic.cause]
    if with_traceback:
        for cause in dict.fromkeys(causes or [error]):
            traceback.print_exception(cause)
    show_diagnostics(error.diagnostics)
    if all(diagnostic.severity == "warning" for diagnostic in error.diagnostics):
        print("error: warnings count as errors under --strict", file=sys.stderr)


def show_scores(
    scores: Iterable[tuple[str, Mapping[str, float]]],
    json_path: str | None,
    stream: TextIO | None = None,
) -> None:
    """Print a line for each metric. The JSON file gets one flat object for each dataset."""
    from runner.training.hooks import as_json_numbers

    objects = []
    for dataset, metrics in scores:
        objects.append(as_json_numbers(metrics))
        for name, value in metrics.items():
            line = printable(f"{dataset}  {name}  {value:.6g}")
            print(
                line, file=sys.stderr if is_stdout(json_path) else stream or sys.stdout, flush=True
            )
    if json_path is not None:
        write_json(json_path, objects)


def is_stdout(path: str | None) -> bool:
    return path in ("-", "/dev/stdout")


def write_json(path: str, value: Any) -> None:
    write_result(path, json.dumps(value, indent=1) + "\n")


def write_result(path: str, text: str) -> None:
    from runner.writers import opened

    if is_stdout(path):
        print(text, end="")
    else:
        with opened(path) as stream:
            stream.write(text.encode("utf-8", "backslashreplace"))


def require_writable(path: str | None, inputs: Iterable[str] = ()) -> None:
    """Refuse a bad path for results before the work is done, rather than after it."""
    if path is None or is_stdout(path):
        return
    if cause := why_unwritable(path):
        raise RunnerError(f"cannot write '{path}': {cause}")
    target = Path(path).resolve()
    if target in (Path(each).resolve() for each in inputs):
        raise RunnerError(f"writing '{path}' would overwrite an input")


def require_json_path(path: str | None) -> None:
    """Replace only an earlier result. `runner check --json a.ini b.ini` must not destroy a.ini."""
    require_writable(path)
    if path is None or is_stdout(path) or not Path(path).is_file():
        return
    with Path(path).open("rb") as file:
        if not re.fullmatch(rb"(\[]\n|\[\n \{.*)?", file.read(8), re.S):
            hint = "--json takes the file to write, or - for stdout"
            raise RunnerError(f"'{path}' exists, and is not an earlier result", hint)
