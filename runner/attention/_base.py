"""What the recurrent decoder asks of an attention."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from runner.errors import Setting, SettingError
from runner.graph import Part


class Query(NamedTuple):
    """What the decoder knows at one or more positions. Each tensor is [rows, time, width]."""

    state: Tensor
    previous_state: Tensor
    input: Tensor


class Attended(NamedTuple):
    """An attention's answer to a `Query`.

    Attributes:
        context: [rows, time, size].
        weights: [rows, time, positions].
        state: What the attention needs at the next position, if anything.
        inner: The answers of the attentions that it combines.
    """

    context: Tensor
    weights: Tensor
    state: Any = None
    inner: Sequence["Attended"] = ()


class BaseAttention(Part):
    """The base class of attentions. `size` is the width of the context that one gives.

    `forward` gives its memory: a tree of batch-first tensors with whatever can be computed
    before decoding. A query may have several consecutive rows for each row of the memory.

    Args:
        edges: Its inputs, whose values `forward` gets under the same keywords.

    Attributes:
        attends_to: The part whose positions its weights are over, if there is exactly one.
        attentions: The attentions that it combines. Its memory is then a list of their memories.
    """

    kind_description = "an attention"
    attends_to: Part | None = None
    attentions: Sequence["BaseAttention"] = ()
    _bound: tuple[int, Part] | None = None

    def bind(self, query_size: int, input_size: int, decoder: Part) -> None:
        """Called by each decoder that uses this attention. The first call runs `build`."""
        if self._bound is None:
            self.build(query_size, input_size)
            self._bound = query_size, decoder
        elif self._bound[0] != query_size:
            size, first = self._bound
            raise SettingError(
                f"'{self.name}' gets queries of width {query_size} here, and of width {size} "
                f"from '{first.name}'",
                "attentions",
                hint="give the decoders one rnn_size, or an attention each",
                related=[Setting(first, "rnn_size", remark="the other width is set here")],
            )

    def build(self, query_size: int, input_size: int) -> None:
        """Make the parameters that depend on the decoder's widths."""

    def initial_state(self, memory: Any) -> Any:
        """What the attention carries from one position to the next: a batch-first tree."""
        return None

    def positions(self, memory: Any) -> Tensor | None:
        """The mask [batch, positions] of its weights, or None if none of them is padding."""
        return getattr(memory, "mask", None)

    def attend(self, memory: Any, state: Any, query: Query) -> Attended:
        """Compute the context for each position of the query, from first to last."""
        raise NotImplementedError
