"""Values that are copied to the host while a GPU goes on working."""

from typing import Generic, TypeVar

import torch

from runner.nn._tensors import map_tensors

T = TypeVar("T")


class Readback(Generic[T]):
    """A tree of tensors, on its way to the host."""

    def __init__(self, tree: T, device: torch.device) -> None:
        self._tree, self._arrival = tree, None
        if device.type == "cuda":
            self._tree = map_tensors(lambda tensor: tensor.to("cpu", non_blocking=True), tree)
            self._arrival = torch.cuda.current_stream(device).record_event()

    def wait(self) -> T:
        """The tree. This waits for the work that was queued before the copy, and for no other."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._tree
