"""The time and memory that a large corpus takes, in a first run and in a second."""

import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers.figures import verdict
from benchmarks.peers.options import Options
from benchmarks.peers.task import SOURCE, TARGET
from benchmarks.peers.watching import Event, Step, watch
from runner.readers import read_lines

# Pairs in each corpus. The first shows what a run costs with next to no data.
SIZES = 10_000, 300_000, 3_000_000
# Training starts so near the end of the first epoch, and is stopped in the second.
_LAST_PAIRS = 1000
_STEPS = 30
_HERE = Path(__file__).parent


class _Training:
    """One `runner train` on the corpus in `corpus`, which has the cache too."""

    name, setting = "runner", "default settings"

    def __init__(self, corpus: Path, pairs: int, options: Options) -> None:
        self._corpus, self._pairs, self._options = corpus, pairs, options
        self._epochs: set[str] = set()
        self.tokenised = self.tokenised_in_training = 0

    @property
    def changed_epoch(self) -> bool:
        return len(self._epochs) > 1

    def command(self, folder: Path) -> tuple[list[str], dict[str, str]]:
        command = [sys.executable, "-P", f"{_HERE}/corpus_counting.py"]
        command += ["train", f"{_HERE}/corpus.ini"]
        command += ["-v", f'data="{self._options.data}/raw"', "-v", f'train="{self._corpus}/train"']
        command += ["-s", f'output="{folder}/run"']
        command += ["-s", f"train_start_offset={self._pairs - _LAST_PAIRS}"]
        return command, {"RUNNER_CACHE": str(self._corpus / "cache")}

    def parse(self, line: str, folder: Path) -> Event | None:
        if sentences := re.match(r"tokenised (\d+)", line):
            self.tokenised += int(sentences[1])
            self.tokenised_in_training += int(sentences[1]) if self._epochs else 0
        if step := re.match(r"step (\d+)  epoch (\d+)", line):
            self._epochs.add(step[2])
            return Step(int(step[1]), 0)
        return None


def measure(options: Options) -> dict[str, Any]:
    corpora = []
    for pairs in SIZES:
        with tempfile.TemporaryDirectory(prefix="corpus-", dir=options.work) as name:
            folder = Path(name)
            distinct = _write_corpus(options.data / "raw", folder, pairs)
            runs = {run: _train(folder, run, pairs, options) for run in ("first", "second")}
        corpora.append({"pairs": pairs, "distinct_pairs": distinct, **runs})
    for corpus in corpora:
        for run in "first", "second":
            least = corpora[0][run]["peak_megabytes"]
            corpus[run]["data_megabytes"] = corpus[run]["peak_megabytes"] - least
    return {"corpora": corpora}


def report(result: dict[str, Any]) -> str:
    layout = "{:>10}{:>11}{:>8}{:>15}{:>9}{:>13}{:>21}"
    heads = "pairs", "distinct", "run", "first step, s", "peak MB", "MB for data"
    lines = [layout.format(*heads, "sentences tokenised")]
    for corpus in result["corpora"]:
        for name in "first", "second":
            run = corpus[name]
            counts = f"{corpus['pairs']:,}", f"{corpus['distinct_pairs']:,}"
            memory = f"{run['peak_megabytes']:,.0f}", f"{run['data_megabytes']:,.0f}"
            seconds = f"{run['first_step_seconds']:.1f}"
            lines.append(layout.format(*counts, name, seconds, *memory, f"{run['tokenised']:,}"))
    small, middle, large = result["corpora"]
    gigabytes = max(large[run]["data_megabytes"] for run in ("first", "second")) * 2**20 / 1e9
    again = large["second"]["tokenised"] + large["first"]["tokenised_in_training"]
    lines.append(verdict("GB for data", gigabytes, 1, higher_is_better=False))
    for run in "first", "second":
        costs = (
            (b[run]["first_step_seconds"] - a[run]["first_step_seconds"])
            / (b["pairs"] - a["pairs"])
            for a, b in ((small, middle), (middle, large))
        )
        text = "seconds for each further million pairs, {} run: {:.1f}, then {:.1f}"
        lines.append(text.format(run, *(cost * 1e6 for cost in costs)))
    lines.append(verdict("sentences tokenised in a later epoch or run", again, 0, False))
    return "\n".join([*lines, "A first run also learns the subwords. Each is measured once."])


def _train(corpus: Path, name: str, pairs: int, options: Options) -> dict[str, float]:
    (folder := corpus / name).mkdir()
    training = _Training(corpus, pairs, options)
    run = watch(
        training,
        folder,
        options.threads,
        lambda run: len(run.ends) >= _STEPS and training.changed_epoch,
    )
    print(f"  {pairs:,} pairs, {name} run: {run.ends[0]:.1f} s", file=sys.stderr, flush=True)
    return {
        "first_step_seconds": run.ends[0],
        "peak_megabytes": run.peak_megabytes,
        "tokenised": training.tokenised,
        "tokenised_in_training": training.tokenised_in_training,
    }


def _write_corpus(raw: Path, folder: Path, pairs: int) -> int:
    """Join the first half of one real pair to the second of another. Count the distinct results."""
    hashes = np.zeros(pairs, np.int64)
    for side in SOURCE, TARGET:
        sentences = [line.split() for line in read_lines(raw / f"train.{side}.gz")]
        heads = [" ".join(words[: len(words) // 2]) for words in sentences]
        tails = [" ".join(words[len(words) // 2 :]) for words in sentences]
        with (folder / f"train.{side}").open("w", encoding="utf-8") as file:
            for number in range(pairs):
                turn, head = divmod(number, len(heads))
                line = f"{heads[head]} {tails[(head + turn + 1) % len(tails)]}\n"
                hashes[number] ^= hash((side, line))
                file.write(line)
    return len(np.unique(hashes))
