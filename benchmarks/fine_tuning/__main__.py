"""Measure LoRA on SmolLM2 against TRL, a plain transformers and peft loop, and `generate`.

python -m benchmarks.fine_tuning path/to/e2e-dataset bfloat16 --json results.json
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.fine_tuning import rows, workload
from benchmarks.measuring import cpu_name, has_bfloat16
from benchmarks.peers.environments import DEFAULT_FOLDER, python_of

ROWS = {
    "bfloat16": "training's speed, memory and first step, where the CPU has bfloat16",
    "float32": "the same in float32, as on a CPU without",
    "generation": "greedy answers to the distinct test inputs",
}
SIDES = ["runner", "trl", "plain"]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.fine_tuning",
        description=__doc__,
        epilog="rows:\n" + "\n".join(f"  {name:12}{text}" for name, text in ROWS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("data", type=Path, metavar="E2E_FOLDER", help="with devset.csv and testset_w_refs.csv")
    add("rows", nargs="*", metavar="ROW", help="by default all that suit this CPU")
    add("--json", type=Path, metavar="FILE", help="write the figures here, after each row")
    add("--repeats", type=int, default=1, metavar="N")
    add("--threads", type=int, default=min(2, os.cpu_count() or 1), metavar="N")
    add("--venvs", type=Path, default=DEFAULT_FOLDER, metavar="DIR", help="default: %(default)s")
    add("--venv", type=Path, metavar="DIR", help="an environment that has TRL and peft already")
    add("--work", type=Path, metavar="DIR", help="keep the runs here")
    add("--model", default=workload.MODEL, help="a name on the hub, or an absolute path")
    trained = parser.add_argument_group("for training").add_argument
    trained("--seconds", type=float, default=15, help="time each side for at least so long")
    trained("--only", choices=SIDES, action="append", help="run this side; it can be repeated")
    generated = parser.add_argument_group("for generation").add_argument
    generated("--inputs", type=int, metavar="N", help="answer only the first N")
    generated("--run", type=Path, metavar="DIR", help="a trained run of workload.ini")
    arguments = parser.parse_intermixed_args()
    if unknown := [row for row in arguments.rows if row not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}; choose from {', '.join(ROWS)}")
    if not all((arguments.data / name).is_file() for name in ("devset.csv", "testset_w_refs.csv")):
        parser.error(f"{arguments.data} must have devset.csv and testset_w_refs.csv")
    if any(getattr(arguments, name) < 1 for name in ("repeats", "threads")):
        parser.error("--repeats and --threads must be at least 1")
    if arguments.venv and not (arguments.venv / "bin/python").exists():
        parser.error(f"{arguments.venv} is not a virtual environment")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"there is no folder {arguments.json.parent} for the JSON file")
    return arguments


def main() -> None:
    arguments = _arguments()
    venv = arguments.venv
    python = venv.absolute() / "bin/python" if venv else python_of("trl", arguments.venvs)
    results: dict[str, Any] = {"cpu": cpu_name(), "threads": arguments.threads, "rows": {}}
    print(f"{results['cpu']}; {arguments.threads} threads", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        options = rows.Options(
            data=arguments.data.absolute(),
            work=(arguments.work or Path(temporary)).absolute(),
            python=python,
            model=arguments.model,
            threads=arguments.threads,
            seconds=arguments.seconds,
            repeats=arguments.repeats,
            inputs=arguments.inputs,
            run=arguments.run and arguments.run.absolute(),
        )
        options.work.mkdir(parents=True, exist_ok=True)
        for name in arguments.rows or [x for x in ROWS if x != "bfloat16" or has_bfloat16()]:
            print(f"\n== {name}: {ROWS[name]}", flush=True)
            started = time.perf_counter()
            if name == "generation":
                figures = rows.generation(options, "bfloat16" if has_bfloat16() else "float32")
                print(rows.generation_report(figures))
            else:
                figures = rows.training(options, name, arguments.only or SIDES)
                print(rows.training_report(figures, name))
            print(f"({name} took {time.perf_counter() - started:.0f} s)", flush=True)
            results["rows"][name] = figures
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
