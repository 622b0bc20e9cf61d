"""The time and peak memory of a whole command, on Linux."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

RUNNER = [sys.executable, "-m", "runner"]
# The allocator settings of `tune_process` in runner/cli/_main.py, for other programs.
OUR_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 62),
    "MALLOC_TOP_PAD_": str(16 << 20),
}


class Cost(NamedTuple):
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.megabytes:.0f} MB"


def measure(command: Sequence[str], environment: Mapping[str, str] | None = None) -> Cost:
    with tempfile.TemporaryFile() as output:
        started = time.perf_counter()
        process = subprocess.Popen(
            command, env={**os.environ, **(environment or {})}, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            raise RuntimeError(f"{' '.join(command)} failed:\n{output.read().decode()[-2000:]}")
    return Cost(seconds, usage.ru_maxrss / 1024)


def thread_environment(threads: int) -> dict[str, str]:
    """Variables that give torch and NumPy this many threads."""
    names = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"
    return dict.fromkeys(names, str(threads))


def has_bfloat16() -> bool:
    return "_bf16" in _cpu_facts().get("flags", "")


def cpu_name() -> str:
    facts = _cpu_facts()
    bfloat16 = "with" if has_bfloat16() else "without"
    model = f"family {facts.get('cpu family')}, model {facts.get('model')}"
    return f"{facts.get('model name')} ({model}), {bfloat16} bfloat16, {os.cpu_count()} cores"


def _cpu_facts() -> dict[str, str]:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return {key.strip(): value.strip() for key, _, value in lines}
