"""Measure `runner` against other toolkits, each installed in a virtual environment of its own.

python -m benchmarks.peers path/to/multi30k training decoding --json results.json
"""

import argparse
import json
import os
import platform
import sys
import tempfile
import time
import traceback
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.measuring import cpu_name
from benchmarks.peers.environments import DEFAULT_FOLDER, VERSIONS
from benchmarks.peers.options import Options

# Each is a module beside this one, with `measure(options) -> dict` and `report(result) -> str`.
ROWS = {
    "products": "the machine's best rate of matrix products",
    "training": "a Transformer's speed, memory and first step, against Eole and Sockeye",
    "recurrent": "the same for an LSTM with attention, against Eole",
    "quality": "the time to a BLEU score, against Eole",
    "decoding": "greedy and beam search, against CTranslate2",
    "overhead": "a small classifier, against a plain torch loop",
    "corpus": "the time and memory that a large corpus takes",
}


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.peers",
        description=__doc__,
        epilog="rows:\n" + "\n".join(f"  {name:11}{text}" for name, text in ROWS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("data", type=Path, metavar="MULTI30K_FOLDER", help="the folder with raw/ and tok/")
    add("rows", nargs="*", metavar="ROW", help="by default all")
    add("--json", type=Path, metavar="FILE", help="write the figures here, after each row")
    add("--repeats", type=_positive, default=3, metavar="N")
    add("--threads", type=_positive, default=min(2, os.cpu_count() or 1), metavar="N")
    add("--venvs", type=Path, default=DEFAULT_FOLDER, metavar="DIR", help="default: %(default)s")
    add("--work", type=Path, metavar="DIR", help="keep the runs here")
    add("--model", type=Path, metavar="DIR", help="a Transformer trained on raw/, for decoding")
    trained = parser.add_argument_group("for training, recurrent and quality").add_argument
    trained("--precision", choices=["auto", "float32"], default="auto", help="for every toolkit")
    trained("--only", choices=["runner", "eole"], help="run one side")
    trained("--bleu", type=float, default=35.0, help="the score at which quality stops")
    arguments = parser.parse_intermixed_args()
    if unknown := [row for row in arguments.rows if row not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}; choose from {', '.join(ROWS)}")
    if not all((arguments.data / name).is_dir() for name in ("raw", "tok")):
        parser.error(f"{arguments.data} must have the folders raw and tok (Multi30k's data/task1)")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"there is no folder {arguments.json.parent} for the JSON file")
    return arguments


def _run_rows(names: list[str], options: Options, json_file: Path | None) -> bool:
    """A row that fails does not stop the others. Return whether all succeeded."""
    own = {name: version(name) for name in ("runner", "torch", "numpy")}
    rows: dict[str, Any] = {}
    results = {
        "cpu": cpu_name(),
        "threads": options.threads,
        "repeats": options.repeats,
        "versions": {"python": platform.python_version(), **own, **VERSIONS},
        "rows": rows,
    }
    print(f"{results['cpu']}; {options.threads} threads; torch {own['torch']}", flush=True)
    succeeded = True
    for name in names:
        print(f"\n== {name}: {ROWS[name]}", flush=True)
        started = time.perf_counter()
        try:
            row = import_module(f"benchmarks.peers.{name}")
            rows[name] = row.measure(options)
            print(row.report(rows[name]))
        except Exception as error:
            traceback.print_exc()
            rows.setdefault(name, {"error": str(error)})
            succeeded = False
        print(f"({name} took {time.perf_counter() - started:.0f} s)", flush=True)
        if json_file:
            json_file.write_text(json.dumps(results, indent=2) + "\n")
    return succeeded


def main() -> None:
    arguments = _arguments()
    with tempfile.TemporaryDirectory() as temporary:
        options = Options(
            data=arguments.data.absolute(),
            venvs=arguments.venvs.absolute(),
            work=(arguments.work or Path(temporary)).absolute(),
            repeats=arguments.repeats,
            threads=arguments.threads,
            precision=arguments.precision,
            bleu=arguments.bleu,
            only=arguments.only,
            model=arguments.model and arguments.model.absolute(),
        )
        options.work.mkdir(parents=True, exist_ok=True)
        succeeded = _run_rows(arguments.rows or list(ROWS), options, arguments.json)
    sys.exit(0 if succeeded else 1)


if __name__ == "__main__":
    main()
