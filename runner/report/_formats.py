"""The table as text. Whatever names and values hold, they stay text in each format."""

import csv
import io
import math
import re
from collections.abc import Callable
from typing import Any

from rich.cells import cell_len

from runner.config.display import printable
from runner.report._table import SECONDS, Row, Spread, Table

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "[": "{[}",  # After `\\`, a bracket or a star would be read as its argument.
    "*": "{*}",
    "±": r"$\pm$",
} | {character: f"\\{character}" for character in "&%$#_{}"}


def reasons(table: Table) -> list[str]:
    """A line for each row that is not healthy. These are too long to be cells."""
    return [printable(f"{row.name}: {row.reason}") for row in table.rows if row.reason]


def cells(table: Table) -> list[list[str]]:
    """The heading and the rows, for people."""
    labels: dict[str, Callable[[Row], str]] = {"run": lambda row: row.name}
    if any(len(row.runs) > 1 for row in table.rows):
        labels["seeds"] = lambda row: str(len(row.folders))
    if any(row.state != "finished" for row in table.rows):
        labels["state"] = lambda row: row.state
    decimals = {name: _decimals(table, name) for name in table.scores}

    def number(row: Row, name: str) -> str:
        if (spread := row.numbers.get(name)) is None:
            return "-"
        if name == SECONDS:
            minutes, seconds = divmod(round(spread.mean), 60)
            return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
        return _spread(spread, decimals[name]) if name in decimals else f"{spread.mean:.0f}"

    heading = [*labels, *table.settings, *("time" if n == SECONDS else n for n in table.numbers)]
    rows = [
        [
            *(label(row) for label in labels.values()),
            *(row.settings.get(name, "-") for name in table.settings),
            *(number(row, name) for name in table.numbers),
        ]
        for row in table.rows
    ]
    return [list(map(printable, line)) for line in (heading, *rows)]


def as_terminal(table: Table) -> str:
    lines = ["  ".join(line).rstrip() for line in _padded(cells(table), table)]
    return "".join(f"{line}\n" for line in (*lines, *reasons(table)))


def as_markdown(table: Table) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$!]", r"\\\g<0>", text)

    heading, *rows = _padded([list(map(escaped, line)) for line in cells(table)], table)
    kinds = _alignments(heading, table)
    rule = [
        "-" * max(len(cell) - 1, 1) + (":" if kind == "r" else "-")
        for cell, kind in zip(heading, kinds, strict=True)
    ]
    text = "".join(f"| {' | '.join(line)} |\n" for line in (heading, rule, *rows))
    return text + "".join(f"\n{escaped(reason)}\n" for reason in reasons(table))


def as_latex(table: Table) -> str:
    escaped = [[cell.translate(str.maketrans(_LATEX)) for cell in line] for line in cells(table)]
    heading, *rows = (" & ".join(line) + r" \\" for line in _padded(escaped, table))
    begin = rf"\begin{{tabular}}{{{''.join(_alignments(escaped[0], table))}}}"
    lines = [begin, r"\toprule", heading, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    # `%` makes each reason a comment, so that a paper's table holds only the table.
    lines += [f"% {reason}" for reason in reasons(table)]
    return "".join(f"{line}\n" for line in lines)


def as_csv(table: Table) -> str:
    """Numbers are whole, with each deviation in a column of its own."""
    heading = ["run", "seeds", "state", *table.settings]
    heading += [each for name in table.numbers for each in (name, f"{name} std")]
    has_reasons = any(row.reason for row in table.rows)
    heading += ["reason"] if has_reasons else []
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_inert, heading))
    for row in table.rows:
        settings = [row.settings.get(name, "") for name in table.settings]
        numbers = [each for name in table.numbers for each in row.numbers.get(name, (None, None))]
        labels = [row.name, str(len(row.folders)), row.state, *settings]
        reason = [_inert(row.reason or "")] if has_reasons else []
        writer.writerow([*map(_inert, labels), *numbers, *reason])
    return text.getvalue()


def as_objects(table: Table) -> list[dict[str, Any]]:
    return [
        {
            "runs": list(map(str, row.folders)),
            "state": row.state,
            "reason": row.reason,
            "settings": {name: row.settings.get(name) for name in table.settings},
            "numbers": {n: {"mean": x.mean, "std": x.deviation} for n, x in row.numbers.items()},
        }
        for row in table.rows
    ]


def _inert(text: str) -> str:
    """A spreadsheet would run a cell that begins as a formula does."""
    text = printable(text)
    is_formula = re.match(r"\s*[=+\-@]", text) and not re.fullmatch(r"-[\d.]+(e[+-]?\d+)?", text)
    return f"'{text}" if is_formula else text


def _decimals(table: Table, name: str) -> int:
    """Four digits of the column's greatest value."""
    greatest = max(abs(row.numbers[name].mean) for row in table.rows if name in row.numbers)
    return min(max(3 - math.floor(math.log10(greatest or 1)), 0), 8)


def _spread(spread: Spread, decimals: int) -> str:
    return " ± ".join(f"{each:.{decimals}f}" for each in spread if each is not None)


def _alignments(line: list[str], table: Table) -> list[str]:
    return ["l"] * (len(line) - len(table.numbers)) + ["r"] * len(table.numbers)


def _padded(lines: list[list[str]], table: Table) -> list[list[str]]:
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    kinds = _alignments(lines[0], table)

    def pad(cell: str, width: int, kind: str) -> str:
        space = " " * (width - cell_len(cell))
        return space + cell if kind == "r" else cell + space

    return [list(map(pad, line, widths, kinds)) for line in lines]
