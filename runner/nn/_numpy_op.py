"""NumPy functions as operations that autograd and `torch.compile` understand."""

import functools
import operator
import sys
import uuid
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

Function = Callable[..., Any]
Dtypes = torch.dtype | Sequence[torch.dtype]

# A torch operator cannot take a function as an argument, so it takes a key into this table.
_OPS: "weakref.WeakValueDictionary[str, NumpyOp]" = weakref.WeakValueDictionary()


def as_op(
    inputs: Dtypes,
    outputs: Dtypes,
    infer_shape: Function | None = None,
    gradient: Function | None = None,
) -> Callable[[Function], "NumpyOp"]:
    """Decorate a function of NumPy arrays so that it takes and gives tensors, on any device.

    Args:
        inputs: The dtype to which each argument is converted.
        outputs: The dtype of the result; or a list of them, for a function that gives a tuple.
        infer_shape: Maps the arguments' shapes to the result's, or to one for each result. A
            size that depends on the data is None. Without it, `torch.compile` breaks its graph.
        gradient: Maps the arguments, followed by the gradient of each result, to the gradient
            of each argument (or None). Without it the results are constants.
    """
    return lambda function: NumpyOp(function, inputs, outputs, infer_shape, gradient)


class NumpyOp:
    """A NumPy function that takes and gives tensors; `as_op` makes one.

    It can be pickled if its functions can, or if it is a global of a module.
    """

    def __init__(
        self,
        function: Function,
        inputs: Dtypes,
        outputs: Dtypes,
        infer_shape: Function | None = None,
        gradient: Function | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._name: str = getattr(function, "__qualname__", None) or repr(function)
        self._function, self._infer_shape, self._gradient = function, infer_shape, gradient
        self._inputs, self._outputs = self._checked_dtypes(inputs), self._checked_dtypes(outputs)
        self._gives_one = isinstance(outputs, torch.dtype)
        # The key is random because torch caches compiled graphs on disk, and the function may have
        # changed since a graph was cached.
        self._key = uuid.uuid4().hex
        _OPS[self._key] = self
        _define_operators()

    def __call__(self, *tensors: Tensor) -> Any:
        if len(tensors) != len(self._inputs):
            raise TypeError(f"{self._name} takes {len(self._inputs)} tensors, not {len(tensors)}")
        converted = []
        for tensor, dtype in zip(tensors, self._inputs, strict=True):
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{self._name} takes tensors, not {type(tensor).__name__}")
            if _generality(tensor.dtype) > _generality(dtype):
                raise TypeError(f"{self._name} declares {dtype}, and was given {tensor.dtype}")
            converted.append((tensor.detach() if self._gradient is None else tensor).to(dtype))
        call = torch.ops.runner.numpy_call
        if self._infer_shape is None and torch.compiler.is_compiling():
            call = torch.compiler.disable(call, reason="as_op needs infer_shape to be compiled")
        results = call(self._key, converted)
        return results[0] if self._gives_one else tuple(results)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        # A decorated function's name now refers to this object, so pickle cannot find the function.
        # Pickle this object by that name instead.
        with suppress(KeyError, AttributeError):
            if operator.attrgetter(self._name)(sys.modules[self.__module__]) is self:
                return self._name
        outputs = self._outputs[0] if self._gives_one else self._outputs
        return NumpyOp, (self._function, self._inputs, outputs, self._infer_shape, self._gradient)

    def _checked_dtypes(self, dtypes: Dtypes) -> list[torch.dtype]:
        listed = list(dtypes) if isinstance(dtypes, list | tuple) else [dtypes]
        if not listed or not all(isinstance(each, torch.dtype) for each in listed):
            raise TypeError(f"{self._name} needs dtypes such as torch.float32, not {dtypes}")
        if torch.bfloat16 in listed:
            raise TypeError(f"NumPy has no bfloat16; declare torch.float32 for {self._name}")
        return listed  # type: ignore[return-value]

    def _shapes(self, inputs: list[Tensor]) -> list[tuple[Any, ...]]:
        assert self._infer_shape is not None
        shapes = self._infer_shape(*(each.shape for each in inputs))
        return [tuple(shapes)] if self._gives_one else [tuple(each) for each in shapes]

    def _run(self, inputs: list[Tensor]) -> list[Tensor]:
        given = self._function(*map(_as_array, inputs))
        arrays = (
            [given] if self._gives_one else _require_tuple(given, len(self._outputs), self._name)
        )
        results = [
            _as_tensor(array, dtype, inputs[0].device, self._name)
            for array, dtype in zip(arrays, self._outputs, strict=True)
        ]
        if self._infer_shape is not None:
            for result, shape in zip(results, self._shapes(inputs), strict=True):
                _require_shape(result, shape, self._name)
        return results

    def _differentiate(self, inputs: list[Tensor], gradients: list[Tensor]) -> list[Tensor]:
        assert self._gradient is not None
        what = f"the gradient of {self._name}"
        given = self._gradient(*map(_as_array, inputs + gradients))
        alone = len(inputs) == 1 and not isinstance(given, list | tuple)
        arrays = [given] if alone else _require_tuple(given, len(inputs), what)
        results = []
        for array, like in zip(arrays, inputs, strict=True):
            if array is None or not (like.is_floating_point() or like.is_complex()):
                results.append(like.new_zeros(like.shape))
            else:
                results.append(_as_tensor(array, like.dtype, like.device, what))
                _require_shape(results[-1], tuple(like.shape), what)
        return results


@functools.cache
def _define_operators() -> None:
    """Register the two torch operators. This waits for first use, to keep importing fast."""

    @torch.library.custom_op("runner::numpy_call", mutates_args=())
    def call(key: str, inputs: list[Tensor]) -> list[Tensor]:
        return _OPS[key]._run(inputs)

    @torch.library.custom_op("runner::numpy_gradient", mutates_args=())
    def gradient(key: str, inputs: list[Tensor], gradients: list[Tensor]) -> list[Tensor]:
        return _OPS[key]._differentiate(inputs, gradients)

    @call.register_fake
    def _(key: str, inputs: list[Tensor]) -> list[Tensor]:
        op, unknown = _OPS[key], torch.library.get_ctx().new_dynamic_size
        return [
            inputs[0].new_empty([unknown() if n is None else n for n in shape], dtype=dtype)
            for shape, dtype in zip(op._shapes(inputs), op._outputs, strict=True)
        ]

    @gradient.register_fake
    def _(key: str, inputs: list[Tensor], gradients: list[Tensor]) -> list[Tensor]:
        return [each.new_empty(each.shape) for each in inputs]

    def remember(ctx: Any, inputs: tuple[str, list[Tensor]], output: list[Tensor]) -> None:
        ctx.op = _OPS[inputs[0]]
        ctx.save_for_backward(*inputs[1])

    def backward(ctx: Any, gradients: list[Tensor]) -> tuple[None, list[Tensor | None]]:
        results = gradient(ctx.op._key, list(ctx.saved_tensors), gradients)
        pairs = zip(results, ctx.needs_input_grad[1], strict=True)
        return None, [result if needed else None for result, needed in pairs]

    call.register_autograd(backward, setup_context=remember)


def _generality(dtype: torch.dtype) -> int:
    """Ranks bool < integer < float < complex. Converting downwards would lose information."""
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _as_array(tensor: Tensor) -> np.ndarray:
    array = tensor.numpy(force=True)
    array.flags.writeable = False  # It shares its memory with a tensor that autograd may need.
    return array


def _as_tensor(array: Any, dtype: torch.dtype, device: torch.device, what: str) -> Tensor:
    copy = np.array(array, order="C")  # An operator's result must not be a view of its input.
    tensor = torch.from_numpy(copy) if copy.dtype.kind in "biufc" else None
    if tensor is None or _generality(tensor.dtype) > _generality(dtype):
        found = "None" if array is None else copy.dtype
        raise TypeError(f"{what} gave {found}, where {dtype} is declared")
    return tensor.to(device, dtype)


def _require_tuple(given: Any, count: int, what: str) -> Sequence[Any]:
    if not isinstance(given, list | tuple) or len(given) != count:
        raise TypeError(f"{what} must give a tuple of {count}")
    return given


def _require_shape(tensor: Tensor, shape: tuple[int | None, ...], what: str) -> None:
    pairs = zip(shape, tensor.shape, strict=False)
    if len(shape) != tensor.dim() or any(wanted not in (None, size) for wanted, size in pairs):
        raise ValueError(f"{what} gave shape {list(tensor.shape)}, where {list(shape)} is expected")
