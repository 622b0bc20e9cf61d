"""Compiling and recomputing, applied to a model's blocks from outside and for training alone."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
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
            with _compiling_once() if self._compile else nullcontext():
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


@contextmanager
def _compiling_once() -> Iterator[None]:
    """Turn off what would compile a block again for a later batch, if torch still has it."""
    import torch._dynamo.config
    import torch._inductor.config
    import torch.fx.experimental._config

    with ExitStack() as stack:
        for config, name, value in (
            # Sizes that are equal in the first batch would have to stay so.
            (torch.fx.experimental._config, "use_duck_shape", False),
            (torch._dynamo.config, "specialize_float", True),
            (torch._inductor.config, "triton.mix_order_reduction", False),
        ):
            if hasattr(config, name):
                stack.enter_context(config.patch({name: value}))
        yield


def _channels_once() -> tuple[Any, Any]:
    return nullcontext(), not_recording()
