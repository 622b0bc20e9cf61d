"""E2E's test set, in which each input has a row for each of its references."""

import csv
import io

from runner.arguments import InputGlob
from runner.dataset import Dataset
from runner.readers import read_text


def distinct_inputs(name: str, path: InputGlob, separator: str) -> Dataset:
    """Each input once, with all its references joined by `separator`."""
    references: dict[str, list[str]] = {}
    for row in csv.DictReader(io.StringIO(read_text(path))):
        references.setdefault(row["mr"], []).append(row["ref"])
    joined = [separator.join(each) for each in references.values()]
    return Dataset(name, {"mr": list(references), "references": joined})
