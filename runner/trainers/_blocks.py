"""Compiling and recomputing, applied to a model's blocks from outside and for training alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from runner.monitoring._channels import not_recording
from runner.nn import Block

_KINDS = (Block, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """The outermost ones, each once."""
    if isinstance(module, _KINDS):
        return [module]
    return list(dict.fromkeys(block for child in module.children() for block in blocks_of(child)))


class BlockOptions:
    def __init__(self, model: nn.Module, compile: bool, recompute: bool) -> None:
        self._blocks = blocks_of(model) if compile or recompute else []
        self._compile, self._recompute = compile, recompute

    @contextmanager
    def applied(self) -> Iterator[None]:
        """For a forward pass and its backward pass."""
        for block in self._blocks:
            block.forward = partial(self._forward, block)
        try:
            yield
        finally:
            for block in self._blocks:
                del block.forward

    def _forward(self, block: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        forward = type(block).forward
        if not torch.is_grad_enabled():  # A search would be compiled for each of its states.
            return forward(block, *arguments, **keywords)
        run = partial(_compiled(forward) if self._compile else forward, block, **keywords)
        if self._recompute:
            return checkpoint(run, *arguments, use_reentrant=False, context_fn=_channels_once)
        return run(*arguments)


@cache
def _compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    """All layers of one class share their compiled code, for any batch size and length."""
    return torch.compile(forward, dynamic=True)


def _channels_once() -> tuple[Any, Any]:
    return nullcontext(), not_recording()
