"""Boxes as an SVG picture, in layers from the data down to the outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from xml.etree.ElementTree import Element, SubElement, tostring

from rich.cells import cell_len

from runner.config.display import printable
from runner.describe._structure import Box

_CHARACTER, _LINE, _PADDING, _GAP, _LAYER_GAP = 7.3, 17, 10, 24, 44
_INK = "#475569"


@dataclass(eq=False)
class _Spot:
    """A box, or the room that a longer arrow needs to pass through a layer."""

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
    frame = {
        "x": spot.x - spot.width / 2,
        "y": spot.top,
        "width": spot.width,
        "height": spot.height,
    }
    fill = "#f1f5f9" if spot.is_series else "#dbeafe"
    attributes = {key: f"{value:.1f}" for key, value in frame.items()}
    SubElement(picture, "rect", attributes, rx="6", fill=fill, stroke=_INK)
    first = spot.top + (spot.height - len(spot.lines) * _LINE) / 2 + 12
    for number, line in enumerate(spot.lines):
        style = f"text-anchor: middle; font-weight: {'normal' if number else 'bold'}"
        place = {"x": f"{spot.x:.1f}", "y": f"{first + number * _LINE:.1f}", "style": style}
        SubElement(picture, "text", place).text = line
