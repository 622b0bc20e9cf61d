"""The comparison as one page: what goes into `page.html`."""

from collections import defaultdict
from collections.abc import Sequence
from importlib import resources
from typing import Any

from runner._extras import require
from runner.report._formats import cells
from runner.report._run import Record, Run
from runner.report._significance import Significance
from runner.report._table import Table

# More would make the page of a large sweep slow to open, and could not be told apart by eye.
_POINTS, _RUNS_WITH_OUTPUTS = 200, 24
_LABELS = ("step", "epoch", "seconds", "kind", "dataset")


def as_page(table: Table, significance: Sequence[Significance]) -> str:
    jinja, plotly = require("jinja2", "report"), require("plotly.offline", "report")
    files = resources.files(__package__)
    template = jinja.Template((files / "page.html").read_text("utf-8"), autoescape=True)
    heading, *lines = cells(table)
    rows = [
        {"cells": line, "keys": [*line[: -len(table.numbers)], *_means(table, row.numbers)]}
        for line, row in zip(lines, table.rows, strict=True)
    ]
    runs = [(number, run) for number, row in enumerate(table.rows) for run in row.runs]
    # Each row's first seed comes before any row's second.
    shown = sorted(runs, key=lambda each: table.rows[each[0]].runs.index(each[1]))
    with_outputs = {run for _, run in shown[:_RUNS_WITH_OUTPUTS]}
    labels = [
        ", ".join(f"{name}={row.settings.get(name, '-')}" for name in table.settings)
        for row in table.rows
    ]
    page: str = template.render(
        heading=heading,
        first_number=len(heading) - len(table.numbers),
        rows=rows,
        tests=list(map(str, significance)),
        runs=[_data(run, row, labels[row], run in with_outputs) for row, run in runs],
        style=(files / "page.css").read_text("utf-8"),
        scripts=[plotly.get_plotlyjs(), (files / "page.js").read_text("utf-8")],
    )
    return page


def _means(table: Table, numbers: dict[str, Any]) -> list[float | str]:
    return [numbers[name].mean if name in numbers else "-" for name in table.numbers]


def _data(run: Run, row: int, label: str, with_outputs: bool) -> dict[str, Any]:
    kept = run.outputs().values() if with_outputs else ()
    return {
        "name": run.name,
        "row": row,
        "label": label,
        "metric": run.metric,
        "settings": list(run.settings.items()),
        "curves": _curves(run),
        "datasets": {
            f"{each['dataset']} ({each['kind']})": {
                key: list(each[key].items()) for key in ("inputs", "outputs", "maps")
            }
            for each in kept
        },
    }


def _curves(run: Run) -> dict[str, Record]:
    points = defaultdict(list)
    for record in run.records():
        source = {"train": "train", "validation": record.get("dataset")}.get(record["kind"])
        for name, value in record.items() if source is not None else ():
            if name not in _LABELS and value is not None:
                points[f"{source}: {name}"].append((record["step"], record["seconds"], value))
    curves = {}
    for name, each in points.items():
        thinned = each[:: -max(1, len(each) // _POINTS)][::-1]
        steps, seconds, values = zip(*thinned, strict=True)
        curves[name] = {"step": steps, "seconds": seconds, "value": [_short(x) for x in values]}
    return curves


def _short(value: float) -> float:
    return float(f"{value:.5g}")
