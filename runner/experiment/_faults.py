"""Failures of a training step, in terms of examples, parts and settings."""

from collections.abc import Sequence
from typing import Any

import torch

from runner.dataset import Dataset
from runner.errors import Problem, Setting
from runner.experiment._model import Model
from runner.feeding._batch import Batch
from runner.graph import Part
from runner.nn._tensors import map_tensors
from runner.trainers._updater import NotFinite

_SHOWN_EXAMPLES = 20


def explain_not_finite(
    model: Model, dataset: Dataset, fault: NotFinite, step: int | None = None
) -> Problem:
    when = "on" if step is None else f"at step {step}, on"
    hint = None if step is None else "lower the learning rate, or set max_grad_norm"
    if fault.parameter is not None:
        owner = next(p for p in model.graph.parts if fault.parameter in model.graph.weights([p]))
        examples = _examples(fault.batches, dataset)
        message = f"the gradient of '{fault.parameter}' is not finite {when} {examples}"
        return Problem(message, Setting(owner), hint)
    for batch in fault.batches:
        if part := _first_not_finite(model, fault, batch):
            message = f"the loss is not finite {when} {_examples([batch], dataset)}"
            return Problem(f"{message}; it begins in '{part.name}'", Setting(part), hint)
    message = f"the loss is not finite {when} {_examples(fault.batches, dataset)}"
    return Problem(message, Setting(fault.trainer), hint)


def is_out_of_memory(error: BaseException | None) -> bool:
    while error is not None:
        exhausted = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if exhausted or (isinstance(error, RuntimeError) and "can't allocate memory" in str(error)):
            return True
        error = error.__cause__
    return False


def explain_out_of_memory(
    model: Model, dataset: Dataset, batch: Batch, step: int | None
) -> Problem:
    """Without a step, it happened outside training."""
    scheme = model.batching(dataset, training=step is not None)
    sizes = ("batch_size", "batch_tokens", "bucket_batch_sizes")
    key = next(each for each in sizes if getattr(scheme, each) is not None)
    hint = f"lower {key}, and raise the trainer's batches_per_update to make up for it"
    if step is None:
        hint = f"lower {key}" if dataset.batching else "set a smaller runners_batch_size"
    longest = max((int(each.max()) for each in batch.lengths.values()), default=None)
    return Problem(
        f"out of memory{f' at step {step},' if step else ''} on a batch of {len(batch)}"
        + (f" with up to {longest} positions" if longest else "")
        + f": {_examples([batch], dataset)}",
        Setting(dataset.batching, key),
        hint,
    )


def _examples(batches: Sequence[Batch], dataset: Dataset) -> str:
    numbers = sorted(int(index) + 1 for batch in batches for index in batch.indices)
    more = f" and {len(numbers) - _SHOWN_EXAMPLES} more" if len(numbers) > _SHOWN_EXAMPLES else ""
    return f"examples {', '.join(map(str, numbers[:_SHOWN_EXAMPLES]))}{more} of '{dataset.name}'"


@torch.no_grad()
def _first_not_finite(model: Model, fault: NotFinite, batch: Batch) -> Part | None:
    culprits = []

    def observe(part: Part | None, value: Any) -> None:
        def inspect(tensor: torch.Tensor) -> torch.Tensor:
            if part is not None and not tensor.isfinite().all():
                culprits.append(part)
            return tensor

        map_tensors(inspect, value)

    losses = [objective.loss for objective in fault.trainer.objectives]
    with model.hardware.autocast():
        model.graph(batch.to(model.hardware.device), losses, observer=observe)
    return culprits[0] if culprits else None
