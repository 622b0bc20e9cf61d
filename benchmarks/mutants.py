"""Does `runner check` keep its promise? Change one token of an example at a time, and see.

Each mutant must be refused with diagnostics, or else train a few steps, validate, and write its
test outputs. The examples run as they are, on a sliver of made-up data in their files' formats.

    python -m benchmarks.mutants --count 1000
"""

import argparse
import contextlib
import random
import re
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from benchmarks.slivers import EXAMPLES, lay_out
from runner import Experiment
from runner.errors import RunnerError

_TOKEN = re.compile(r'"[^"\n]*"|<[\w.]+>|\$\w+|\d+\.?\d*(?:e-?\d+)?|[\w.]+|\S')
_STRANGERS = ["0", "-1", "1", "2", "0.5", "1e9", "None", "True", '""', '"x"', "[]", "inf", "nan"]
_STEPS = 3


@dataclass(frozen=True)
class Mutant:
    example: str
    text: str
    change: str


def mutants(count: int, seed: int) -> Iterator[Mutant]:
    draw = random.Random(seed)
    for number in range(count):
        example = EXAMPLES[number % len(EXAMPLES)]
        text = re.sub(r"(?m)^;.*\n", "", example.read_text(encoding="utf-8"))
        tokens = list(_TOKEN.finditer(text))
        # Most slips in names and brackets are caught by the parser; values reach deeper.
        values = [each for each in tokens if _is_value(text, each)]
        token = draw.choice(values if draw.random() < 0.7 else tokens)
        new = _mutated(token[0], [each[0] for each in values], draw)
        line = text.count("\n", 0, token.start()) + 1
        changed = text[: token.start()] + new + text[token.end() :]
        yield Mutant(example.name, changed, f"line {line}: {token[0]} -> {new}")


def outcome(mutant: Mutant) -> str:
    """Whether it is "refused" or "trained". Any exception is a broken promise."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        changes = lay_out(mutant.example, Path(folder))
        Path(mutant.example).write_text(mutant.text, encoding="utf-8")
        changes += [f"max_steps={_STEPS}"]
        experiment = Experiment(mutant.example, config_changes=changes, quiet=True)
        try:
            warnings = experiment.check()
        except RunnerError as error:
            for each in error.diagnostics:
                if each.location is None:
                    raise AssertionError(f"a diagnostic has no place: {each}") from error
            return "refused"
        experiment.train()
        main = experiment.model
        records = Path(main.output, "metrics.jsonl").read_text(encoding="utf-8")
        if main.val_dataset is not None and '"validation"' not in records:
            raise AssertionError("it did not validate")
        for output in (each for dataset in main.test_datasets or () for each in dataset.outputs):
            excused = any(output.path in warning.message for warning in warnings)
            if not Path(output.path).exists() and not excused:
                raise AssertionError(f"it did not write {output.path}")
        return "trained"


def _is_value(text: str, token: re.Match[str]) -> bool:
    before = text[text.rfind("\n", 0, token.start()) + 1 : token.start()]
    return "=" in before and token[0] not in "[](),="


def _mutated(token: str, values: list[str], draw: random.Random) -> str:
    def kind(text: str) -> str:
        return "0" if text[0].isdigit() else "a" if text[0].isalpha() else text[0]

    at = draw.randrange(len(token))
    alike = [each for each in values if kind(each) == kind(token) and each != token] or [""]
    choices = [
        "",
        token[:at] + token[at + 1 :],
        token[:at] + draw.choice("ae_.s") + token[at + 1 :],
        draw.choice(_STRANGERS),
        draw.choice(_STRANGERS),
        draw.choice(values),
        *draw.choices(alike, k=4),
    ]
    return draw.choice([each for each in choices if each != token])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shard", type=int, nargs=2, default=(0, 1), metavar=("NUMBER", "OF"))
    options = parser.parse_args()
    tally: Counter[str] = Counter()
    number, shards = options.shard
    for mutant in islice(mutants(options.count, options.seed), number, None, shards):
        try:
            tally[outcome(mutant)] += 1
        except Exception as error:
            tally["broke the promise"] += 1
            print(
                mutant.example, mutant.change, *traceback.format_exception_only(error), flush=True
            )
    print(", ".join(f"{number} {name}" for name, number in tally.items()))
    return int("broke the promise" in tally)


if __name__ == "__main__":
    sys.exit(main())
