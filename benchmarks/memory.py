"""Does memory stay flat as streamed data grows, and as a run goes on?

python -m benchmarks.memory path/to/multi30k/raw --minutes 20
"""

import argparse
import re
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.check_cost import streamed_example
from benchmarks.measuring import RUNNER, cpu_name, measure


def _growth(data: Path, folder: Path) -> None:
    costs = []
    for times in 2, 20:
        settings = [
            f'output="{folder}/run{times}"',
            "max_steps=30",
            "test_datasets=[]",
            "val_dataset=None",
        ]
        flags = [piece for setting in settings for piece in ("-s", setting)]
        costs.append(measure([*RUNNER, "train", *streamed_example(data, folder, times), *flags]))
        print(f"{times} copies of the data: {costs[-1].megabytes:.0f} MB at the peak", flush=True)
    print(
        f"ten times the data takes {costs[1].megabytes / costs[0].megabytes:.3f} times the memory"
    )


def _duration(data: Path, folder: Path, minutes: int) -> None:
    settings = [
        f'output="{folder}/long"',
        "epochs=1000",
        "validation_period=200",
        'checkpoint_period="1m"',
    ]
    flags = [piece for setting in settings for piece in ("-s", setting)]
    command = [*RUNNER, "train", *streamed_example(data, folder, 2), *flags]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            for minute in range(1, minutes + 1):
                time.sleep(60)
                if process.poll() is not None:
                    raise RuntimeError("the run ended early")
                status = Path(f"/proc/{process.pid}/status").read_text()
                megabytes = int(re.findall(r"VmRSS:\s+(\d+)", status)[0]) / 1024
                steps = re.findall(r'"step": (\d+)', (folder / "long/metrics.jsonl").read_text())
                print(f"minute {minute}, step {(steps or [0])[-1]}: {megabytes:.0f} MB", flush=True)
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of raw Multi30k")
    parser.add_argument("--minutes", type=int, default=20)
    options = parser.parse_args()
    print(cpu_name())
    with tempfile.TemporaryDirectory() as folder:
        if options.minutes:
            _duration(options.data.resolve(), Path(folder), options.minutes)
        _growth(options.data.resolve(), Path(folder))


if __name__ == "__main__":
    main()
