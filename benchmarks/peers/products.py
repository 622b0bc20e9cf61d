"""The best rate of matrix products that this machine reaches, which bounds training."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.measuring import OUR_ALLOCATOR, has_bfloat16, thread_environment
from benchmarks.peers.options import Options


def measure(options: Options) -> dict[str, Any]:
    """For each precision, the best GFLOP/s, and the best by shape and way of multiplying."""
    precisions = ["float32", "bfloat16"] if has_bfloat16() else ["float32"]
    # The number of threads must be set before NumPy is imported.
    timing = [sys.executable, "-P", str(Path(__file__).with_name("products_timing.py"))]
    output = subprocess.check_output(
        [*timing, str(options.repeats), *precisions],
        env={**os.environ, **thread_environment(options.threads), **OUR_ALLOCATOR},
    )
    return {
        precision: {"best": max(max(ways.values()) for ways in shapes.values()), "shapes": shapes}
        for precision, shapes in json.loads(output).items()
    }


def report(result: dict[str, Any]) -> str:
    lines = []
    for precision, rates in result.items():
        lines.append(f"{precision}: {rates['best']:.0f} GFLOP/s at best")
        for shape, ways in rates["shapes"].items():
            cells = "".join(f"{way:>11}{rate:5.0f}" for way, rate in ways.items())
            lines.append(f"  {shape:20}{cells}")
    return "\n".join(lines)
