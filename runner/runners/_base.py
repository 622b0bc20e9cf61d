"""`Runner`, the base class of all runners."""

from collections.abc import Callable, Mapping
from typing import Any

from runner.graph import Node, Part

Postprocess = Callable[[list[Any]], Any]


class Runner:
    """Makes one output series from the value of one node.

    Args:
        output_series: The name of the series.
        decoder: The part whose output it gives.
        fetch: The node whose value `outputs` gets.
        losses: Nodes that give a `Loss`. Each is logged as `output_series/name` on the datasets
            that have the series it needs.
        postprocess: Maps a batch of outputs to as many others.

    Attributes:
        rising_losses: The names of those `losses` for which higher is better.
    """

    kind_description = "a runner"
    rising_losses: tuple[str, ...] = ()

    def __init__(
        self,
        output_series: str,
        decoder: Part,
        fetch: Node,
        losses: Mapping[str, Node] | None = None,
        postprocess: Postprocess | None = None,
    ) -> None:
        self.output_series, self.decoder, self.fetch = output_series, decoder, fetch
        self.losses = dict(losses or {})
        self.postprocess = postprocess

    def outputs(self, value: Any) -> list[Any]:
        """One output for each example of the batch, as plain Python or NumPy values."""
        raise NotImplementedError
