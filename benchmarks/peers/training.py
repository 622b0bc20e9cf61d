"""A Transformer's training speed, memory and time to the first step, against Eole and Sockeye."""

from typing import Any

from benchmarks.peers import products, speed
from benchmarks.peers.eole import Eole
from benchmarks.peers.figures import verdict
from benchmarks.peers.options import Options
from benchmarks.peers.recipe import Recipe
from benchmarks.peers.sockeye import Sockeye
from benchmarks.peers.task import Task

SECONDS = 20
# Each weight is multiplied and added once forward and twice backward, for a target token or for
# the source token that comes with it. Attention's own products, about 1% more, are left out.
_FLOP_PER_PARAMETER = 6


def measure(options: Options) -> dict[str, Any]:
    task = Task.prepare(Recipe("workload"), options.data / "raw", options)
    precision = "bfloat16" if task.bfloat16 else "float32"
    limit = products.measure(options)[precision]["best"]
    toolkits = speed.compare(task, {"eole": Eole, "sockeye": Sockeye}, SECONDS)
    ratios = speed.ratios(toolkits)
    if ours := toolkits.get("runner"):
        flops = _FLOP_PER_PARAMETER * ours["parameters"] * ours["tokens_per_second"]["median"]
        ratios["share_of_products"] = flops / 1e9 / limit
    return {"precision": precision, "best_gflops": limit, "toolkits": toolkits, "ratios": ratios}


def report(result: dict[str, Any]) -> str:
    ratios, bfloat16 = result["ratios"], result["precision"] == "bfloat16"
    lines = speed.table(result["toolkits"])
    if "speed" in ratios:
        lines += [
            verdict("speed over the fastest peer's", ratios["speed"], 2.5 if bfloat16 else 1.5),
            f"  and over that peer's with our allocator: {ratios['speed_with_our_allocator']:.2f}",
            verdict("memory over the leanest peer's", ratios["memory"], 1, False),
            verdict("first step over the quickest peer's", ratios["first_step"], 1, False),
        ]
    if share := ratios.get("share_of_products"):
        what = f"share of the best {result['precision']} rate, {result['best_gflops']:.0f} GFLOP/s"
        lines.append(f"{what}: {share:.2f}" if bfloat16 else verdict(what, share, 0.7))
    return "\n".join(lines)
