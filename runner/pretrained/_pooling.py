"""Generation on a CPU, in which each distinct token is read once and its keys are never moved.

The prompts are read as one packed row. Each layer's keys and values then stay in a pool, and a row
of the search is only a list of places in it. So rows share what they have in common, and dropping
or repeating a row copies none of its keys.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.nn import PooledKeysValues, compute_dtype
from runner.pretrained._network import Network
from runner.pretrained._packing import PackedRow
from runner.pretrained._text import Contexts

# The name of a step's attention in transformers' registry.
_NAME = "runner_pooled"


@dataclass(frozen=True)
class _Pooled:
    """What the rows have read.

    Attributes:
        layers: Each layer's pool. A token has the same slot in all of them.
        slots: [rows, time]; where each token is in the pools.
        positions: [rows, time]; its position in its row, or -1 for padding.
    """

    layers: list[PooledKeysValues]
    slots: Tensor
    positions: Tensor


class _StepMask(NamedTuple):
    """What the layers get as their mask. `offsets` [rows, 1, time] is -inf for hidden keys."""

    cache: _Pooled
    offsets: Tensor


# This is a ContextVar because a model passes none of its arguments on to the making of its masks.
_STEPPING: ContextVar[_Pooled] = ContextVar("pooled_step")


class SharedPool:
    """A path for `Generator`. It needs a model that can run a packed row."""

    def __init__(self, network: Network, reach: float) -> None:
        import transformers

        transformers.AttentionInterface.register(_NAME, _attention)
        transformers.AttentionMaskInterface.register(_NAME, _mask)
        self._network, self._reach = network, reach

    @property
    def reach(self) -> float:
        return self._reach if self._network.packs else 0

    def start(self, prompts: Contexts, written: Tensor) -> tuple[Tensor, _Pooled]:
        import transformers

        network, time = self._network, written.shape[1]
        lengths = prompts.mask.sum(dim=1, keepdim=True)
        ids = nn.functional.pad(prompts.ids, (0, time))
        ids = ids.scatter(1, lengths + torch.arange(time), written)
        positions = torch.arange(ids.shape[1]).expand_as(ids)
        real = positions < lengths + time
        row = PackedRow(ids, real)
        cache: Any = transformers.DynamicCache()
        last = row.places.gather(1, lengths + time - 1)[:, 0]
        with row.running():
            states, _ = network.call(last, **row.inputs | {"cache": cache, "use_cache": True})
        layers = [
            PooledKeysValues.of(_joined(each.keys, each.values), heads=each.keys.shape[1])
            for each in cache.layers
        ]
        return network.logits(states), _Pooled(layers, row.places, positions.masked_fill(~real, -1))

    def step(self, cache: _Pooled, tokens: Tensor) -> tuple[Tensor, _Pooled]:
        network, config = self._network, self._network.model.config
        position = cache.positions.amax(dim=1, keepdim=True) + 1
        slot = cache.layers[0].pool.used + torch.arange(len(tokens))[:, None]
        cache = _Pooled(
            cache.layers,
            torch.cat([cache.slots, slot], dim=1),
            torch.cat([cache.positions, position], dim=1),
        )
        usual, stepping = config._attn_implementation, _STEPPING.set(cache)
        config._attn_implementation = _NAME
        try:
            states, _ = network.call(
                None,
                input_ids=tokens[:, None],
                position_ids=position,
                attention_mask=torch.ones_like(position),
                use_cache=False,
            )
        finally:
            config._attn_implementation = usual
            _STEPPING.reset(stepping)
        return network.logits(states), cache

    def select(self, cache: _Pooled, rows: Tensor) -> _Pooled:
        return _Pooled(cache.layers, cache.slots[rows], cache.positions[rows])


def _joined(keys: Tensor, values: Tensor) -> Tensor:
    """From [batch, heads, time, width] each, to [batch, time, 2 * heads * width]."""
    return torch.stack([keys.transpose(1, 2), values.transpose(1, 2)], dim=2).flatten(2)


def _mask(*, mask_function: Callable[..., Tensor], **_: Any) -> _StepMask:
    """`mask_function` is the model's own rule of who sees whom, such as a sliding window."""
    cache = _STEPPING.get()
    keys, first = cache.positions, cache.positions.new_zeros(())
    visible = mask_function(first, first, keys[:, -1:], keys) & (keys >= 0)
    return _StepMask(cache, torch.where(visible, 0.0, -torch.inf)[:, None])


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: _StepMask, **options: Any
) -> tuple[Tensor, None]:
    """From [rows, heads, 1, width] each, to [rows, 1, heads, width]."""
    (rows, heads, _, width), key_heads = query.shape, key.shape[1]
    pool = mask.cache.layers[module.layer_idx].pool
    pool.add(_joined(key, value))
    # The heads that share their keys count as consecutive rows of one head.
    queries = query.float().reshape(rows, key_heads, -1, width).transpose(1, 2)
    if (scaling := options.get("scaling")) not in (None, width**-0.5):
        queries = queries * (scaling * width**0.5)
    with torch.autocast("cpu", enabled=False):
        contexts = PooledKeysValues(pool, mask.cache.slots, mask.offsets).attend(
            queries.reshape(-1, 1, key_heads * width)
        )
    contexts = contexts.to(compute_dtype(query)).view(rows, -1, key_heads, width).transpose(1, 2)
    return contexts.reshape(rows, 1, heads, width), None
