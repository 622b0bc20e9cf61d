"""The tensors of a few examples."""

from dataclasses import dataclass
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
                tensor = tensor.pin_memory()
            # The host would read a copy that is still on its way.
            return tensor.to(target, non_blocking=target.type != "cpu")

        tensors: dict[Field, Collated] = {
            field: tuple(map(move, value)) if isinstance(value, tuple) else move(value)
            for field, value in self.tensors.items()
        }
        return Batch(tensors, self.indices, self.lengths)
