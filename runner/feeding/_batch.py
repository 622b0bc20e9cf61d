"""The tensors of a few examples."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.feeding._fields import Collated, Field


@dataclass(frozen=True, eq=False)
class Batch:
    """Collated examples, looked up by field.

    `indices` are the examples' positions in their dataset. `lengths` has the unpadded lengths of
    each sequence field, START and END included. Both stay on the host, so that reading them never
    waits for a device.
    """

    tensors: dict[Field, Collated]
    indices: np.ndarray
    lengths: dict[Field, np.ndarray]

    def __getitem__(self, field: Field) -> Any:
        return self.tensors[field]

    def __contains__(self, field: Field) -> bool:
        return field in self.tensors

    def __len__(self) -> int:
        return len(self.indices)

    def to(self, device: torch.device | str) -> "Batch":
        """The same batch on `device`. A copy to a GPU overlaps with the work queued there."""
        target = torch.device(device)

        def move(tensor: Tensor) -> Tensor:
            if target.type == "cuda" and tensor.is_cpu:
                return _send_ahead(tensor, target)
            # The host would read a copy that is still on its way.
            return tensor.to(target, non_blocking=target.type != "cpu")

        tensors: dict[Field, Collated] = {
            field: tuple(map(move, value)) if isinstance(value, tuple) else move(value)
            for field, value in self.tensors.items()
        }
        return Batch(tensors, self.indices, self.lengths)


def _send_ahead(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy on a stream of its own, while the GPU is still at an earlier step."""
    working, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        sent = tensor.pin_memory().to(device, non_blocking=True)
    working.wait_stream(copying)
    sent.record_stream(working)
    return sent


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
