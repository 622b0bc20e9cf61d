"""Measure how `runner init` and `runner train` grow with the rows of a table.

python -m benchmarks.tables path/to/adult-train.csv 15
"""

import argparse
import json
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.measuring import RUNNER, cpu_name, measure

_STEPS = 600


def enlarged(lines: list[str], times: int) -> str:
    """Copies of the rows. The first cell, a whole number, tells the copies apart."""
    rows = [line.partition(",") for line in lines if line.strip()]
    return "".join(f"{first}.{copy},{rest}\n" for copy in range(times) for first, _, rest in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a CSV file without a header")
    parser.add_argument("target", help="the number of the column to predict")
    arguments = parser.parse_args()
    lines = arguments.table.read_text().splitlines()
    print(cpu_name())
    for times in 1, 10:
        with tempfile.TemporaryDirectory() as folder:
            data, ini, run = (f"{folder}/{name}" for name in ("data.csv", "exp.ini", "run"))
            Path(data).write_text(enlarged(lines, times))
            cache = {"RUNNER_CACHE": f"{folder}/cache"}
            init = measure(
                [*RUNNER, "init", data, "--target", arguments.target, "--output", ini], cache
            )
            changes = (
                f'output="{run}"',
                f"max_steps={_STEPS}",
                "batch_size=512",
                "logging_period=50",
            )
            flags = [x for each in (*changes, f"validation_period={_STEPS}") for x in ("-s", each)]
            train = measure([*RUNNER, "train", ini, *flags], cache)
            records = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
            ends = [each["seconds"] for each in records if each["kind"] == "train"]
            step = median(later - earlier for earlier, later in pairwise(ends)) / 50
            print(
                f"{times * len(lines):,} rows: init {init.seconds:.1f} s, {_STEPS} steps "
                f"{train.seconds:.1f} s in {train.megabytes:.0f} MB, a step {1000 * step:.1f} ms"
            )


if __name__ == "__main__":
    main()
