"""Print the GFLOP/s of matrix products as JSON. The arguments are the repeats and precisions."""

import json
import sys
import time
from collections.abc import Callable

import torch

SHAPES = (2048, 256, 1024), (2048, 1024, 256), (2048, 2048, 2048), (64, 256, 1024)
_SECONDS_A_TRIAL = 0.1
# NumPy's threads spin for a while after a product, and would take torch's cores.
_SECONDS_TO_SETTLE = 0.15


def _ways(inputs: torch.Tensor, weight: torch.Tensor) -> dict[str, Callable[[], object]]:
    ways: dict[str, Callable[[], object]] = {"torch.mm": lambda: torch.mm(inputs, weight.T)}
    if torch.backends.mkldnn.is_available():
        linear = torch.ops.mkldnn._linear_pointwise
        ways["oneDNN"] = lambda: linear(inputs, weight, None, "none", [], "")
    if inputs.dtype == torch.float32:
        left, right = inputs.numpy(), weight.numpy().T
        ways["NumPy"] = lambda: left @ right
    return ways


def _products_per_second(product: Callable[[], object]) -> float:
    count, started = 0, time.perf_counter()
    while (seconds := time.perf_counter() - started) < _SECONDS_A_TRIAL:
        product()
        count += 1
    return count / seconds


def _rates(shape: tuple[int, int, int], dtype: torch.dtype, repeats: int) -> dict[str, float]:
    rows, inner, columns = shape
    inputs, weight = torch.randn(rows, inner).to(dtype), torch.randn(columns, inner).to(dtype)
    rates = {}
    for way, product in _ways(inputs, weight).items():
        product()
        best = max(_products_per_second(product) for _ in range(repeats))
        rates[way] = best * 2 * rows * inner * columns / 1e9
    time.sleep(_SECONDS_TO_SETTLE)
    return rates


def main() -> None:
    repeats, *precisions = sys.argv[1:]
    rates = {
        precision: {
            " x ".join(map(str, shape)): _rates(shape, getattr(torch, precision), int(repeats))
            for shape in SHAPES
        }
        for precision in precisions
    }
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
