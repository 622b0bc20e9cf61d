"""What `runner check` costs: against importing torch, and as data and sections grow tenfold.

python -m benchmarks.check_cost path/to/multi30k/raw
"""

import argparse
import gzip
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import RUNNER, cpu_name, measure

_EXAMPLE = Path(__file__).resolve().parent.parent / "examples/translation.ini"
_CHECK = [*RUNNER, "check"]


def streamed_example(data: Path, folder: Path, times: int) -> list[str]:
    """The example, streamed, on `times` copies of the training set and with its usual subwords."""
    files = [folder / f"{times}.{language}" for language in ("en", "de")]
    for file in files:
        file.write_bytes(gzip.decompress((data / f"train{file.suffix}.gz").read_bytes()) * times)
    ini = folder / f"data{times}.ini"
    ini.write_text(
        f'[include]\nfiles=["{_EXAMPLE}"]\n[main]\ntrain_dataset=<large>\n'
        f'[large:train]\ndata=["{files[0]}", "{files[1]}"]\nbuffer_size=10000\n'
    )
    return [str(ini), "-v", f'data="{data}"']


def _with_sections(data: Path, folder: Path, count: int) -> list[str]:
    """The example with a chain of `count` more encoders, each of which is built and run."""
    chain = "".join(
        f"[e{number}]\nclass=encoders.RecurrentEncoder\nrnn_layers=[({size}, 'forward')]\n"
        f"input_sequence=<{f'e{number - 1}' if number else 'source'}>\n"
        for number, size in enumerate([*[4] * (count - 1), 256])
    )
    ini = folder / f"sections{count}.ini"
    last = f"[encoder]\ninput_sequence=<e{count - 1}>\n"
    ini.write_text(f'[include]\nfiles=["{_EXAMPLE}"]\n{last}{chain}')
    return [str(ini), "-v", f'data="{data}"']


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of raw Multi30k")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    data = options.data.resolve()
    print(cpu_name())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cache = {"RUNNER_CACHE": str(folder / "cache")}
        check = [*_CHECK, str(_EXAMPLE), "-v", f'data="{data}"']
        print(f"the first check, which learns subwords: {measure(check, cache).seconds:.1f} s")
        pairs = [
            (measure([sys.executable, "-c", "import torch"]), measure(check, cache))
            for _ in range(options.rounds)
        ]
        base, ours = (statistics.median(pair[side].seconds for pair in pairs) for side in (0, 1))
        print(f"import torch {base:.2f} s, check {ours:.2f} s: {ours / base:.2f} times")
        for what, make, sizes in (
            ("data", streamed_example, (4, 40)),
            ("sections", _with_sections, (40, 400)),
        ):
            small, large = (measure([*_CHECK, *make(data, folder, size)], cache) for size in sizes)
            print(
                f"{what} x{sizes[0]}: {small}; x{sizes[1]}: {large}; "
                f"{large.seconds / small.seconds:.1f} times the time, "
                f"{large.megabytes / small.megabytes:.2f} times the memory"
            )


if __name__ == "__main__":
    main()
