"""The `runner` command, which also writes down what `run` cost from text to text.

python timed_run.py COST_FILE run FOLDER ...
"""

import json
import re
import sys
import time
from pathlib import Path
from typing import Any


def write_cost(path: str, started: float) -> None:
    """The seconds since then, and the peak memory. `ru_maxrss` would count the parent's too."""
    seconds = time.perf_counter() - started
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    Path(path).write_text(json.dumps([seconds, int(kilobytes) / 1024]))


def main() -> int:
    from runner.cli import _main

    cost, tune_process = sys.argv.pop(1), _main.tune_process

    def tune_and_watch() -> None:
        tune_process()  # It must come before torch is imported, as it does in the command.
        from runner.inference import Predictor

        outputs = Predictor.outputs

        def timed(*arguments: Any) -> Any:
            started = time.perf_counter()
            results = outputs(*arguments)
            write_cost(cost, started)
            return results

        Predictor.outputs = timed

    _main.tune_process = tune_and_watch
    return _main.main()


if __name__ == "__main__":
    sys.exit(main())
