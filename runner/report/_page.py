"""The comparison as one HTML page. This gathers the data that `page.html` shows."""

import math
from collections import defaultdict
from collections.abc import Sequence
from importlib import resources
from typing import Any

from runner.config.values import map_leaves
from runner.errors import RunnerError, require
from runner.report._run import Record, Run
from runner.report._table import Table, cells, reasons

# Limits on a curve's points and on the runs whose outputs are included. They keep the page of a
# large sweep quick to open.
_POINTS, _RUNS_WITH_OUTPUTS = 200, 24
# The keys of a line of `metrics.jsonl` that are not curves.
_LABELS = ("step", "epoch", "seconds", "kind", "dataset")


def as_page(table: Table, tests: Sequence[str]) -> str:
    jinja, plotly = require("jinja2", "report"), require("plotly.offline", "report")
    files = resources.files(__package__)
    template = jinja.Template((files / "page.html").read_text("utf-8"), autoescape=True)
    heading, *lines = cells(table)
    first_number = len(heading) - len(table.numbers)
    rows = [
        {"cells": line, "keys": [*line[:first_number], *_means(table, row.numbers)]}
        for line, row in zip(lines, table.rows, strict=True)
    ]
    runs = [(number, run) for number, row in enumerate(table.rows) for run in row.runs]
    # Each row's first seed comes before any row's second.
    shown = sorted(runs, key=lambda each: table.rows[each[0]].runs.index(each[1]))
    datasets, remarks = {}, reasons(table)
    for _, run in shown[:_RUNS_WITH_OUTPUTS]:
        try:
            datasets[run] = _datasets(table, run)
        except RunnerError as error:
            remarks.append(f"{run.name}: {error.diagnostics[0].message}")
    labels = [
        ", ".join(f"{name}={row.settings.get(name, '-')}" for name in table.settings)
        for row in table.rows
    ]
    page: str = template.render(
        heading=heading,
        first_number=first_number,
        rows=rows,
        count=sum(len(row.folders) for row in table.rows),
        remarks=remarks,
        tests=tests,
        runs=[
            {
                "name": run.name,
                "row": row,
                "label": labels[row],
                "metric": run.metric and table.score_name(run, run.metric),
                "settings": list(run.settings.items()),
                "curves": _curves(table, run),
                "datasets": datasets.get(run, {}),
            }
            for row, run in runs
        ],
        style=(files / "page.css").read_text("utf-8"),
        scripts=[plotly.get_plotlyjs(), (files / "page.js").read_text("utf-8")],
    )
    return page


def _means(table: Table, numbers: dict[str, Any]) -> list[float | str]:
    return [numbers[name].mean if name in numbers else "-" for name in table.numbers]


def _datasets(table: Table, run: Run) -> dict[str, Record]:
    def hidden(_: object, leaf: Any) -> Any:
        return table.hide(leaf) if isinstance(leaf, str) else leaf

    return {
        f"{dataset} ({kind})": {
            "digests": list(run.input_digests(dataset, kept).items()),
            **{
                key: map_leaves(list(kept[key].items()), hidden)
                for key in ("inputs", "outputs", "maps")
            },
        }
        for (kind, dataset), kept in run.outputs().items()
    }


def _curves(table: Table, run: Run) -> dict[str, Record]:
    points = defaultdict(list)
    for record in run.records():
        source = {"train": "train", "validation": record.get("dataset")}.get(record["kind"])
        if source is None:
            continue
        for name, value in record.items():
            if name not in _LABELS and isinstance(value, int | float):
                curve = f"{source}: {table.score_name(run, name)}"
                points[curve].append((record["step"], record["seconds"], value))
    curves = {}
    for name, each in points.items():
        steps, seconds, values = zip(*_thinned(each), strict=True)
        curves[name] = {"step": steps, "seconds": seconds, "value": [_short(x) for x in values]}
    return curves


def _thinned(points: list[tuple[int, float, float]]) -> list[tuple[int, float, float]]:
    """Both ends, and the lowest and highest point of each stretch, so that no spike is lost."""
    if len(points) <= _POINTS:
        return points
    values = [value for _, _, value in points]
    width = math.ceil(2 * len(points) / _POINTS)
    kept = {0, len(points) - 1}
    for start in range(0, len(points), width):
        stretch = range(start, min(start + width, len(points)))
        kept |= {min(stretch, key=values.__getitem__), max(stretch, key=values.__getitem__)}
    return [points[index] for index in sorted(kept)]


def _short(value: float) -> float:
    return float(f"{value:.5g}")
