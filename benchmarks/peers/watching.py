"""Start a toolkit's training, and time the lines of its log by one clock for all toolkits."""

import os
import re
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from benchmarks.measuring import thread_environment

# A run that writes nothing for so long has hung.
_SILENCE_SECONDS = 600


class Step(NamedTuple):
    """An update, and its target tokens: with `</s>`, and without `<s>` or padding."""

    number: int
    tokens: float


class Score(NamedTuple):
    """The validation BLEU after the last step."""

    bleu: float


class Size(NamedTuple):
    parameters: int


Event = Step | Score | Size


class Toolkit(Protocol):
    name: str
    # How it is set up for this CPU, in words.
    setting: str

    def command(self, folder: Path) -> tuple[Sequence[str | Path], Mapping[str, str]]:
        """The command that trains in this empty folder, and its environment variables."""

    def parse(self, line: str, folder: Path) -> Event | None: ...


@dataclass
class Run:
    """`ends` are the seconds from the start of the process to the end of each step."""

    ends: list[float] = field(default_factory=list)
    tokens: list[float] = field(default_factory=list)
    bleu_by_step: dict[int, float] = field(default_factory=dict)
    parameters: int = 0
    peak_megabytes: float = 0.0

    def add(self, event: Event, seconds: float) -> None:
        match event:
            case Step(number, tokens):
                if number != len(self.ends) + 1:
                    raise RuntimeError(f"step {number} was logged after step {len(self.ends)}")
                self.ends.append(seconds)
                self.tokens.append(tokens)
            case Score(bleu):
                self.bleu_by_step[len(self.ends)] = bleu
            case Size(parameters):
                self.parameters = parameters


def watch(
    toolkit: Toolkit,
    folder: Path,
    threads: int,
    is_done: Callable[[Run], bool],
    environment: Mapping[str, str] | None = None,
) -> Run:
    """Train until `is_done`, or to the end. The output is kept in `folder`, as `output.log`."""
    command, own = toolkit.command(folder)
    variables = {**os.environ, **thread_environment(threads), **own, **(environment or {})}
    run, last_lines = Run(), deque[str](maxlen=25)
    started = time.perf_counter()
    with (
        (folder / "output.log").open("w", encoding="utf-8", buffering=1) as log,
        subprocess.Popen(
            command,
            cwd=folder,
            env=variables | {"PYTHONUNBUFFERED": "1", "CUDA_VISIBLE_DEVICES": ""},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as process,
    ):
        try:
            while line := _next_line(process):
                seconds = time.perf_counter() - started
                log.write(f"{seconds:9.3f}  {line}")
                last_lines.append(line)
                if (event := toolkit.parse(line, folder)) is not None:
                    run.add(event, seconds)
                    run.peak_megabytes = max(run.peak_megabytes, _peak_megabytes(process.pid))
                    if is_done(run):
                        return run
            if process.wait() or not run.ends:
                ending = "".join(last_lines)
                raise RuntimeError(f"{toolkit.name} ended with {process.returncode}:\n{ending}")
            return run
        finally:
            process.kill()


def _next_line(process: "subprocess.Popen[str]") -> str:
    assert process.stdout is not None
    watchdog = threading.Timer(_SILENCE_SECONDS, process.kill)
    watchdog.start()
    try:
        return str(process.stdout.readline())
    finally:
        watchdog.cancel()


def _peak_megabytes(process: int) -> float:
    """Unlike `ru_maxrss`, this leaves out the parent's memory. It is 0 once the process ends."""
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(peak[1]) / 1024 if peak else 0.0
