"""A model as boxes: its data and parts, what each reads, and their shapes and parameters."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runner.config.display import printable
from runner.describe._documented import written
from runner.experiment._model import Model
from runner.feeding import Field
from runner.feeding._corpus import Corpus
from runner.graph import Fetch, Grid, Node, Part, States
from runner.graph._walk import fields_of, inputs_of
from runner.search import Decoding


@dataclass(frozen=True, eq=False)
class Box:
    """A series that is read, or a part. `parameters` is None for a series."""

    name: str
    kind: str
    shape: str
    parameters: int | None
    inputs: tuple["Box", ...] = ()

    @property
    def details(self) -> list[str]:
        count = f"{self.parameters:,} parameters" if self.parameters else ""
        return [each for each in (self.kind, self.shape, count) if each]


def boxes_of(model: Model, corpora: Sequence[Corpus]) -> list[Box]:
    """Each comes after its inputs. Shapes are those that real examples give, if there are any."""
    shapes = _shapes(model, corpora)
    boxes: dict[object, Box] = {}
    counted: set[int] = set()
    for part in model.graph.parts:
        sources = list(dict.fromkeys(_sources(part)))
        for field in (each for each in sources if isinstance(each, Field)):
            boxes.setdefault(field.series, Box(field.series, "series", shapes.get(field, ""), None))
        keys = (each.series if isinstance(each, Field) else each for each in sources)
        inputs = tuple(dict.fromkeys(boxes[key] for key in keys if key in boxes))
        own = [each for each in part.parameters() if id(each) not in counted]
        counted |= set(map(id, own))
        kind = written(type(part)) or type(part).__name__
        width = f"width {part.size}" if hasattr(part, "size") else ""
        count = sum(each.numel() for each in own)
        boxes[part] = Box(part.name, kind, shapes.get(part) or width, count, inputs)
    return list(boxes.values())


def as_tree(boxes: Sequence[Box]) -> str:
    """From the outputs down to the data. What was shown before is only named."""
    read = {each for box in boxes for each in box.inputs}
    lines, shown = [], set()
    stack = [(box, "", "") for box in reversed(boxes) if box not in read]
    while stack:
        box, branch, below = stack.pop()
        is_new = box not in shown or not box.inputs
        shown.add(box)
        details = "  ".join(box.details) if is_new else "(above)"
        lines.append(branch + printable(f"{box.name}  {details}"))
        for number, each in enumerate(reversed(box.inputs) if is_new else ()):
            marks = ("├── ", "│   ") if number else ("└── ", "    ")
            stack.append((each, below + marks[0], below + marks[1]))
    total = sum(box.parameters or 0 for box in boxes)
    return "".join(f"{line}\n" for line in [*lines, f"{total:,} parameters in all"])


def _sources(node: Node) -> Iterator[Part | Field]:
    """What a part reads, directly or through a fetch; a search reads its decoder."""
    edges = list(inputs_of(node))
    if isinstance(node, Part) and not edges:
        edges = [each for key, each in vars(node).items() if isinstance(each, Part)]
    for each in edges:
        if isinstance(each, Fetch):
            yield from _sources(each)
        elif isinstance(each, Part | Field):
            yield each


def _shapes(model: Model, corpora: Sequence[Corpus]) -> dict[Node, str]:
    shapes: dict[Node, str] = {}
    model.graph.eval()
    for corpus in corpora:
        parts = [each for each in model.graph.parts if set(fields_of([each])) <= set(corpus.fields)]
        computable: list[Node] = [*corpus.fields, *parts]
        nodes = [each for each in computable if each not in shapes]
        if nodes and len(corpus):
            batch = corpus.take(range(min(2, len(corpus))))
            with model.active("describing"), model.blaming(None, "running"), torch.no_grad():
                values = model.graph(batch.to(model.hardware.device), nodes)
            for node, value in zip(nodes, values, strict=True):
                shapes[node] = _shape(node, value, node in batch.lengths)
    return shapes


def _shape(node: Node, value: Any, is_sequence: bool) -> str:
    if isinstance(value, Decoding) and isinstance(node, Part):
        return f"[batch, time, {node.size}]"
    is_sequence = is_sequence or isinstance(value, States)
    tensor = value.values if isinstance(value, States | Grid) else value
    tensor = tensor[0] if isinstance(node, Field) and isinstance(tensor, tuple) else tensor
    if not isinstance(tensor, Tensor) or not tensor.dim():
        return ""
    named = ["batch", "time"] if is_sequence and tensor.dim() > 1 else ["batch"]
    return f"[{', '.join([*named, *map(str, tensor.shape[len(named) :])])}]"
