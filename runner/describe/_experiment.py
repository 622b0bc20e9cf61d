"""An experiment or a run: its INI with the defaults filled in, and its graph as text or SVG."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import torch
from rich.cells import cell_len
from torch import Tensor

from runner.assembly import Assembly
from runner.checking.check import check_experiment
from runner.compat.manager import CompatibleMain
from runner.config.builder import Builder
from runner.config.diagnostics import printable
from runner.config.printing import format_document
from runner.describe._parts import written
from runner.errors import RunnerError
from runner.feeding import Corpus, Field
from runner.graph import Fetch, Grid, Node, Part, States, fields_of, inputs_of
from runner.inference import Predictor
from runner.run_folder.record import writable_sections
from runner.search import Decoding
from runner.source import Changes, ExperimentSource

# Sizes in the picture, in pixels.
_CHARACTER, _LINE, _PADDING, _GAP, _LAYER_GAP = 7.3, 17, 10, 24, 44
_INK = "#475569"


@dataclass(frozen=True)
class Description:
    """What an experiment is made of.

    Attributes:
        configuration: An INI file that means the same, with each default written out and marked.
        tree: The parts, from the outputs down to the data, with their shapes and parameters.
        svg: The same as a picture.
    """

    configuration: str
    tree: str
    svg: str


def describe_experiment(
    config_path: str | os.PathLike[str] | Mapping[str, Mapping[str, Any]],
    config_changes: Changes = (),
    *,
    variables: Changes = (),
    variants: Sequence[str] = (),
    strict: bool = False,
) -> Description:
    """Check an experiment and describe it. The arguments are those of `Experiment`.

    A run whose data is gone is described too, with widths in place of shapes.
    """
    source = ExperimentSource(config_path, config_changes, variables, variants)
    try:
        plan, _ = check_experiment(source.read(), strict, resuming=source.run is not None)
    except RunnerError as error:
        if source.run is None:
            raise
        note = printable(f"No shapes, since {error.diagnostics[0].message}") + "\n"
        assembly, corpora = Predictor.from_source(source, None, strict).assembly, []
        builder = Builder(source.read(), data_files=False)
        builder.check(CompatibleMain)
    else:
        assembly, builder, note = plan.assembly, plan.assembly.builder, ""
        corpora = [*plan.corpora.values(), *(each.corpus for each in plan.dataset_runs.values())]
    boxes = boxes_of(assembly, corpora)
    return Description(_configuration(builder), as_tree(boxes) + note, as_svg(boxes))


def _configuration(builder: Builder) -> str:
    paragraphs = []
    for name, values in writable_sections(builder.document)[0].items():
        if (bound := builder.accepted_keys(name)) is None:
            continue
        # A key of [DEFAULT] means nothing in a section that has no such argument.
        lines = [format_document({name: {k: v for k, v in values.items() if k.lower() in bound}})]
        for key, value in builder.default_arguments(name).items():
            text = written(value)
            lines.append(f"{key}={text}  ; default\n" if text else f"; {key} has its default\n")
        paragraphs.append("".join(lines))
    return "\n".join(paragraphs)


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


def boxes_of(assembly: Assembly, corpora: Sequence[Corpus]) -> list[Box]:
    """A box for each series and part, inputs first. Shapes come from running real examples."""
    shapes = _shapes(assembly, corpora)
    boxes: dict[object, Box] = {}
    counted: set[int] = set()
    for part in assembly.graph.parts:
        sources = list(dict.fromkeys(_sources(part)))
        for source in sources:
            if isinstance(source, Field) and source.series not in boxes:
                boxes[source.series] = Box(source.series, "series", shapes.get(source, ""), None)
        keys = (each.series if isinstance(each, Field) else each for each in sources)
        inputs = tuple(dict.fromkeys(boxes[key] for key in keys if key in boxes))
        own = [each for each in part.parameters() if id(each) not in counted]
        counted |= set(map(id, own))
        kind = written(type(part)) or type(part).__name__
        width = f"width {part.size}" if hasattr(part, "size") else ""
        count = sum(each.numel() for each in own)
        boxes[part] = Box(part.name, kind, shapes.get(part) or width, count, inputs)
    return list(boxes.values())


def _sources(node: Node) -> Iterator[Part | Field]:
    """The parts and series that a part reads. A search has no inputs, so it gets its decoder."""
    edges = list(inputs_of(node))
    if isinstance(node, Part) and not edges:
        edges = [each for each in vars(node).values() if isinstance(each, Part)]
    for each in edges:
        if isinstance(each, Fetch):
            yield from _sources(each)
        elif isinstance(each, Part | Field):
            yield each


def _shapes(assembly: Assembly, corpora: Sequence[Corpus]) -> dict[Node, str]:
    shapes: dict[Node, str] = {}
    assembly.graph.eval()
    for corpus in corpora:
        parts = [
            each for each in assembly.graph.parts if set(fields_of([each])) <= set(corpus.fields)
        ]
        computable: list[Node] = [*corpus.fields, *parts]
        nodes = [each for each in computable if each not in shapes]
        if nodes and len(corpus):
            batch = corpus.take(range(min(2, len(corpus))))
            with assembly.active("describing"), assembly.blaming(None, "running"), torch.no_grad():
                values = assembly.graph(batch.to(assembly.hardware.device), nodes)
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


def as_tree(boxes: Sequence[Box]) -> str:
    """Draw the boxes as text, from the outputs down. A box that appears again is only named."""
    read = {each for box in boxes for each in box.inputs}
    lines, shown = [], set()
    stack = [(box, "", "") for box in reversed(boxes) if box not in read]
    while stack:
        box, branch, below = stack.pop()
        is_new = box not in shown or not box.inputs
        shown.add(box)
        details = "  ".join(box.details) if is_new else "(above)"
        lines.append(branch + printable(f"{box.name}  {details}"))
        if not is_new:
            continue
        for number, each in enumerate(reversed(box.inputs)):
            marks = ("├── ", "│   ") if number else ("└── ", "    ")
            stack.append((each, below + marks[0], below + marks[1]))
    total = sum(box.parameters or 0 for box in boxes)
    return "".join(f"{line}\n" for line in [*lines, f"{total:,} parameters in all"])


@dataclass(eq=False)
class _Spot:
    """A box's place in the picture, or an empty place where an arrow crosses a layer."""

    lines: list[str] = field(default_factory=list)
    above: list["_Spot"] = field(default_factory=list)
    is_series: bool = False
    x: float = 0.0
    top: float = 0.0
    height: float = 0.0

    @property
    def width(self) -> float:
        return max((cell_len(line) * _CHARACTER + 2 * _PADDING for line in self.lines), default=0)


def as_svg(boxes: Sequence[Box]) -> str:
    layers = _layers(boxes)
    width, height = _place(layers)
    size = {"width": f"{width:.0f}", "height": f"{height:.0f}"}
    picture = Element("svg", size, xmlns="http://www.w3.org/2000/svg")
    picture.set("viewBox", f"0 0 {size['width']} {size['height']}")
    picture.set("style", "font: 12px monospace; background: white")
    for spot in (each for layer in layers for each in layer):
        _draw_arrows(picture, spot)
        if spot.lines:
            _draw_box(picture, spot)
    return tostring(picture, "unicode") + "\n"


def _layers(boxes: Sequence[Box]) -> list[list[_Spot]]:
    # Each box is as low as its readers allow, which keeps arrows short.
    height = dict.fromkeys(boxes, 0)
    for box in reversed(boxes):
        for each in box.inputs:
            height[each] = max(height[each], height[box] + 1)
    layers: list[list[_Spot]] = [[] for _ in range(max(height.values(), default=0) + 1)]
    spots: dict[Box, _Spot] = {}
    for box in boxes:
        lines = list(map(printable, [box.name, *box.details]))
        spots[box] = spot = _Spot(lines, is_series=box.parameters is None)
        for each in box.inputs:
            last = spots[each]
            for passed in range(height[each] - 1, height[box], -1):
                layers[passed].append(last := _Spot(above=[last]))
            spot.above.append(last)
        layers[height[box]].append(spot)
    return layers[::-1]


def _place(layers: list[list[_Spot]]) -> tuple[float, float]:
    widths = [sum(spot.width + _GAP for spot in layer) + _GAP for layer in layers]
    top = float(_GAP)
    for layer, width in zip(layers, widths, strict=True):
        layer.sort(key=lambda spot: fmean([each.x for each in spot.above] or [max(widths)]))
        left = (max(widths) - width) / 2 + _GAP
        height = max((len(spot.lines) for spot in layer), default=0) * _LINE + 2 * _PADDING
        for spot in layer:
            spot.x, spot.top, spot.height = left + spot.width / 2, top, height
            left += spot.width + _GAP
        top += height + _LAYER_GAP
    return max(widths), top - _LAYER_GAP + _GAP


def _draw_arrows(picture: Element, spot: _Spot) -> None:
    above = sorted(spot.above, key=lambda each: each.x)
    borders = [spot.x + spot.width * (n / max(len(above), 1) - 0.5) for n in range(len(above) + 1)]
    for source, ends in zip(above, pairwise(borders), strict=True):
        x, start, end = fmean(ends), source.top + source.height, spot.top
        middle = (start + end) / 2
        curve = f"M{source.x:.1f},{start} C{source.x:.1f},{middle} {x:.1f},{middle} {x:.1f},"
        path = f"{curve}{end - 7}" if spot.lines else f"{curve}{end} v{spot.height}"
        SubElement(picture, "path", d=path, fill="none", stroke=_INK)
        if spot.lines:
            SubElement(picture, "path", d=f"M{x:.1f},{end} l-4,-8 h8 z", fill=_INK)


def _draw_box(picture: Element, spot: _Spot) -> None:
    left = spot.x - spot.width / 2
    frame = {"x": left, "y": spot.top, "width": spot.width, "height": spot.height}
    fill = "#f1f5f9" if spot.is_series else "#dbeafe"
    attributes = {key: f"{value:.1f}" for key, value in frame.items()}
    SubElement(picture, "rect", attributes, rx="6", fill=fill, stroke=_INK)
    first = spot.top + (spot.height - len(spot.lines) * _LINE) / 2 + 12
    for number, line in enumerate(spot.lines):
        style = f"text-anchor: middle; font-weight: {'normal' if number else 'bold'}"
        place = {"x": f"{spot.x:.1f}", "y": f"{first + number * _LINE:.1f}", "style": style}
        SubElement(picture, "text", place).text = line
