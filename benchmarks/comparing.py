"""`runner compare` on many runs, against importing torch.

python -m benchmarks.comparing RUN_FOLDER

The runs are copies of that one without its weights, each with another seed or batch size.
"""

import argparse
import re
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import RUNNER, cpu_name, measure

_SEEDS = 4


def copies(run: Path, folder: Path, count: int) -> None:
    heavy = shutil.ignore_patterns("*.safetensors", "checkpoints", "tensorboard")
    for number in range(count):
        ini = shutil.copytree(run, folder / f"run-{number}", ignore=heavy) / "experiment.ini"
        own = f"random_seed={number % _SEEDS}\nrunners_batch_size={number // _SEEDS + 1}\n"
        text = re.sub(r"(?m)^(random_seed|runners_batch_size)=.*\n", "", ini.read_text("utf-8"))
        ini.write_text(text.replace("[main]\n", f"[main]\n{own}"), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(cpu_name())
    with tempfile.TemporaryDirectory() as name:
        copies(options.run, Path(name), options.runs)
        commands = {
            "import torch": [sys.executable, "-c", "import torch"],
            "the table": [*RUNNER, "compare", name],
            "with the page": [*RUNNER, "compare", name, "--html", f"{name}/page.html"],
        }
        rounds = [[measure(x).seconds for x in commands.values()] for _ in range(options.rounds)]
    medians = list(map(statistics.median, zip(*rounds, strict=True)))
    for what, seconds in zip(commands, medians, strict=True):
        print(f"{what}: {seconds:.2f} s, {seconds / medians[0]:.2f} times")


if __name__ == "__main__":
    main()
