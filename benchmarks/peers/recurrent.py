"""The training speed of an LSTM with additive attention and input feeding, against Eole."""

from typing import Any

from benchmarks.peers import speed
from benchmarks.peers.eole import Eole
from benchmarks.peers.figures import verdict
from benchmarks.peers.options import Options
from benchmarks.peers.recipe import Recipe
from benchmarks.peers.task import Task

SECONDS = 10


def measure(options: Options) -> dict[str, Any]:
    task = Task.prepare(Recipe("recurrent"), options.data / "raw", options)
    toolkits = speed.compare(task, {"eole": Eole}, SECONDS)
    return {"toolkits": toolkits, "ratios": speed.ratios(toolkits)}


def report(result: dict[str, Any]) -> str:
    lines = speed.table(result["toolkits"])
    if ratios := result["ratios"]:
        lines += [
            verdict("speed over Eole's", ratios["speed"], 2),
            f"  and over Eole's with our allocator: {ratios['speed_with_our_allocator']:.2f}",
        ]
    return "\n".join(lines)
