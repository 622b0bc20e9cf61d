"""A whole model: it owns each part once, and computes what is asked of it."""

import copy
from collections.abc import Callable, Iterable, Sequence
from types import MethodType
from typing import Any

from torch import Tensor, nn

from runner.errors import SettingError
from runner.feeding import Field
from runner.feeding._batch import Batch
from runner.graph._parameters import addressed, initialise, name_apart, share
from runner.graph._part import BATCH, Fetch, Node, Part
from runner.graph._values import Loss
from runner.graph._walk import in_order, inputs_of, owner_of, parts_of
from runner.monitoring import debug, debug_enabled
from runner.monitoring._channels import begin_pass
from runner.nn._tensors import map_tensors

Observer = Callable[[Part | None, Any], None]
# Fetches that are made for one request, such as an n-best search, must not pile up.
_KEPT_ORDERS = 256


class PartError(Exception):
    """A part raised `__cause__` while the graph ran."""

    def __init__(self, part: Part) -> None:
        super().__init__(f"in part '{part.name}'")
        self.part = part

    def describe_inputs(self) -> str:
        """The parts that it reads, with their widths, since sizes are the usual cause."""
        parts = [node for node in inputs_of(self.part) if isinstance(node, Part)]
        return ", ".join(
            f"'{each.name}' (width {each.size})" for each in parts if hasattr(each, "size")
        )


class Graph(nn.Module):
    """The parts that `nodes` need. Making it applies their `initializers` and `reuse`."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        super().__init__()
        self.parts = parts_of(nodes)
        # A list, since a section may be called `train` or `type`.
        self._owned = nn.ModuleList(self.parts)
        self._orders: dict[tuple[Node, ...], list[Node]] = {}
        problems = list(name_apart(self.parts))
        for part in self.parts:
            problems += [*initialise(part), *share(part)]
        if problems:
            raise SettingError.gather(problems)

    def weights(self, parts: Iterable[Part] | None = None) -> dict[str, Tensor]:
        """Parameters and buffers as `part.path`. A shared one has only its first name."""
        named: dict[int, tuple[str, Tensor]] = {}
        for part in self.parts if parts is None else parts:
            for path, tensor in part.state_dict(keep_vars=True).items():
                named.setdefault(id(tensor), (f"{part.name}.{path}", tensor))
        return dict(named.values())

    def parameters_matching(self, pattern: str) -> dict[str, nn.Parameter]:
        """The parameters that a pattern such as "encoder" or "encoder.layers.*.weight" names."""
        found = addressed(self.parts, pattern)
        weights = self.weights().items()
        return {k: v for k, v in weights if isinstance(v, nn.Parameter) and id(v) in found}

    def family(self, part: Part) -> list[Part]:
        """A part, and those that it built for itself."""
        return [each for each in self.parts if part in (each, each.built_by)]

    def replica(self) -> "Graph":
        """The same model with weights of its own, to be another member of an ensemble."""
        return copy.deepcopy(self, {id(self._orders): {}})

    def forward(
        self,
        batch: Batch,
        fetches: Sequence[Node],
        replicas: Sequence["Graph"] = (),
        observer: Observer | None = None,
    ) -> list[Any]:
        """The value of each fetch. Whatever they share is computed once.

        Args:
            batch: The data.
            fetches: Any nodes whose parameters this graph owns.
            replicas: The other models of an ensemble. A loss is then the mean of all models',
                and any other value that is not fetched across models is the first model's.
            observer: Is called with each part and each value, in the order of computing.
        """
        begin_pass(self.training)
        key = tuple(fetches)
        if (order := self._orders.get(key)) is None:
            if len(self._orders) >= _KEPT_ORDERS:
                self._orders.clear()
            order = self._orders[key] = in_order(key)
        models = [{}, *(dict(zip(self.parts, each.parts, strict=True)) for each in replicas)]
        values: list[dict[Node, Any]] = [{} for _ in models]
        for node in order:
            if node is BATCH or isinstance(node, Field):
                results = [batch if node is BATCH else batch[node]] * len(models)
            else:
                results = _compute(node, models, values)
                if isinstance(node, Part) and debug_enabled("shapes"):
                    debug(f"{node.name}: {_shapes(results[0])}", label="shapes")
                if observer is not None:
                    observer(owner_of(node), results[0])
            for known, result in zip(values, results, strict=True):
                known[node] = result
        return [_merge([known[node] for known in values]) for node in key]


def _compute(
    node: Part | Fetch, models: list[dict[Part, Part]], values: list[dict[Node, Any]]
) -> list[Any]:
    arguments = [_arguments(node, known) for known in values]
    try:
        if isinstance(node, Fetch) and node.joint:
            lists = {name: [each[name] for each in arguments] for name in node.edges}
            return [node.function(**lists)] * len(models)
        return [_bound(node, model)(**each) for model, each in zip(models, arguments, strict=True)]
    except Exception as error:
        if (part := owner_of(node)) is None:
            raise
        raise PartError(part) from error


def _arguments(node: Part | Fetch, known: dict[Node, Any]) -> dict[str, Any]:
    def value(edge: Any) -> Any:
        if isinstance(edge, list | tuple):
            return [known[item] for item in edge]
        return None if edge is None else known[edge]

    return {name: value(edge) for name, edge in node.edges.items()}


def _bound(node: Part | Fetch, model: dict[Part, Part]) -> Callable[..., Any]:
    """The node's function, on the weights of one model."""
    if isinstance(node, Part):
        return model.get(node, node)
    if isinstance(node.function, MethodType) and node.owner is not None and node.owner in model:
        return MethodType(node.function.__func__, model[node.owner])
    return node.function


def _shapes(value: Any) -> str:
    words = [type(value).__name__]

    def note(tensor: Tensor) -> Tensor:
        words.append(str(list(tensor.shape)))
        return tensor

    map_tensors(note, value)
    return " ".join(words)


def _merge(values: list[Any]) -> Any:
    first = values[0]
    if isinstance(first, Loss) and len(values) > 1:
        return Loss(sum((each.total for each in values[1:]), first.total) / len(values), first.size)
    return first
