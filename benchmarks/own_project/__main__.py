"""Time examples/augmented.ini against the same project in a plain loop and in Lightning.

python -m benchmarks.own_project path/to/fashion-mnist --lightning path/to/venv
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.measuring import RUNNER, cpu_name, measure, thread_environment

_HERE = Path(__file__).resolve().parent
_EXAMPLES = _HERE.parent.parent / "examples"


def _ours(data: Path, epochs: int, folder: Path, environment: dict[str, str]) -> list[float]:
    command = [*RUNNER, "train", str(_EXAMPLES / "augmented.ini"), "-v", f'data="{data}"']
    for change in f'output="{folder}/run"', f"epochs={epochs}":
        command += ["-s", change]
    whole = measure(command, environment | {"RUNNER_CACHE": str(folder / "cache")}).seconds
    last = json.loads((folder / "run/metrics.jsonl").read_text().splitlines()[-1])
    return [whole, last["seconds"], last["label/Accuracy"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of Fashion-MNIST's files")
    parser.add_argument("--lightning", type=Path, help="a virtual environment that has Lightning")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1, help="the loader's worker takes another")
    arguments = parser.parse_args()
    pythons = {"plain": sys.executable}
    if arguments.lightning:
        pythons["lightning"] = str(arguments.lightning.absolute() / "bin/python")
    environment, data = thread_environment(arguments.threads), arguments.data.absolute()
    found: dict[str, list[list[float]]] = {name: [] for name in ["runner", *pythons]}
    for name in list(found) * arguments.repeats:
        with tempfile.TemporaryDirectory() as folder:
            if name == "runner":
                found[name].append(_ours(data, arguments.epochs, Path(folder), environment))
                continue
            command = [pythons[name], _HERE / "peers.py", name, data, arguments.epochs, folder]
            cost = measure(list(map(str, command)), environment | {"PYTHONPATH": str(_EXAMPLES)})
            found[name].append([cost.seconds, *json.loads(Path(folder, "result.json").read_text())])
    print(cpu_name())
    medians = {name: list(map(median, zip(*runs, strict=True))) for name, runs in found.items()}
    for name, (whole, training, accuracy) in medians.items():
        ratios = (
            ours / theirs
            for ours, theirs in zip(medians["runner"], (whole, training), strict=False)
        )
        shares = " and ".join(f"{x:.2f}" for x in ratios)
        print(
            f"{name:10} whole command {whole:.1f} s, training {training:.1f} s, "
            f"accuracy {accuracy:.3f}; runner takes {shares} of that"
        )


if __name__ == "__main__":
    main()
