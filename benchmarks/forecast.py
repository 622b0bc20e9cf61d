"""How near `runner check --forecast` comes to the run that follows it.

python -m benchmarks.forecast examples/intents.ini -v 'data="path/to/data_full.json.gz"'
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

from benchmarks.measuring import RUNNER, measure

_SECONDS = {"h": 3600, "min": 60, "s": 1}
_MEBIBYTES = {"MiB": 1, "GiB": 1024}


def _amount(forecast: str, name: str, units: dict[str, int]) -> float:
    (text,) = re.findall(rf"^  {name} +(.*?)(?::| of |$)", forecast, re.MULTILINE)
    pairs = re.findall(r"([\d.,]+) (\w+)", text)
    return sum(float(number.replace(",", "")) * units[unit] for number, unit in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="an INI file, and its flags")
    arguments = parser.parse_args().arguments
    with tempfile.TemporaryDirectory() as folder:
        arguments += ["-s", f'output="{folder}/run"', "--overwrite"]
        command = [*RUNNER, "check", "--forecast", *arguments]
        forecast = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        real = measure([*RUNNER, "train", *arguments])
    seconds, memory = _amount(forecast, "time", _SECONDS), _amount(forecast, "memory", _MEBIBYTES)
    print(
        f"{Path(arguments[0]).stem:20} {seconds:.0f} s for {real.seconds:.0f} "
        f"({seconds / real.seconds:.2f}), {memory:.0f} MiB for {real.megabytes:.0f} "
        f"({memory / real.megabytes:.2f})"
    )


if __name__ == "__main__":
    main()
