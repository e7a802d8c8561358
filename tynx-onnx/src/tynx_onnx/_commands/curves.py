"""A picture of a run's loss and its metric. Every run draws one, so it needs no matplotlib."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from tynx.extend import files

Point = tuple[float, float]

_WIDTH, _HEIGHT = 900, 360
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 24, 44, 308
_INK, _GRID = "#333333", "#dddddd"
_SERIES = {"training": ("", "#0072b2"), "validation": ("val_", "#d55e00")}
_FONT_SIZE = 13
_NO_METRICS = ("epoch", "step", "lr", "loss")


class _Line(NamedTuple):
    points: list[Point]
    colour: str
    is_curve: bool = False


class _Text(NamedTuple):
    text: str
    centre: Point
    colour: str = _INK


def check_format(path: Path) -> None:
    if path.suffix not in (".svg", ".png"):
        raise ValueError(f"--plot: expected an .svg or .png file, got {str(path)!r}")
    if path.suffix == ".png" and importlib.util.find_spec("PIL") is None:
        raise ImportError("--plot: a .png needs Pillow (pip install pillow); an .svg does not")


def save(path: Path, history: Sequence[Mapping[str, float]]) -> None:
    metrics = [key for key in history[0] if key not in _NO_METRICS and not key.startswith("val_")]
    figures = ["loss", *metrics[:1]]
    width = _WIDTH / len(figures)
    marks = [
        x for n, figure in enumerate(figures) for x in _panel(history, figure, n * width, width)
    ]
    with files.replacing(path) as stream:
        (_write_png if path.suffix == ".png" else _write_svg)(marks, stream)


def _round_step(span: float) -> float:
    """1, 2 or 5 times a power of ten, such that about five steps cover the span."""
    power = 10.0 ** math.floor(math.log10(span / 5))
    return next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 6)


def _panel(
    history: Sequence[Mapping[str, float]], figure: str, offset: float, width: float
) -> list[_Line | _Text]:
    left, right, epochs = offset + _LEFT, offset + width - _RIGHT, len(history)
    curves = {
        name: [(row["epoch"], row[key]) for row in history if math.isfinite(row[key])]
        for name, (prefix, _) in _SERIES.items()
        if (key := prefix + figure) in history[0]
    }
    values = [value for curve in curves.values() for _, value in curve]
    is_share = figure.endswith("accuracy")
    low, high = (min([*values, 0.95]), 1.0) if is_share else (0.0, max([*values, 1e-30]))
    step = _round_step(high - low)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)

    def place(epoch: float, value: float) -> Point:
        across = (epoch - 1) / (epochs - 1) if epochs > 1 else 0.5
        up = (value / step - first) / (last - first)
        return left + across * (right - left), _BOTTOM - up * (_BOTTOM - _TOP)

    marks: list[_Line | _Text] = [_Text(figure.replace("_", " "), (left + 24, _TOP - 22))]
    marks.append(_Text("epoch", ((left + right) / 2, _BOTTOM + 36)))
    for tick in range(first, last + 1):
        y = place(1, tick * step)[1]
        label = f"{tick * step:.0%}" if is_share else f"{tick * step:.4g}"
        marks += [_Line([(left, y), (right, y)], _GRID), _Text(label, (left - 28, y))]
    stride = max(int(_round_step(epochs)), 1)
    for epoch in range(stride, epochs + 1, stride):
        marks.append(_Text(str(epoch), (place(epoch, 0)[0], _BOTTOM + 16)))
    for index, (name, curve) in enumerate(curves.items()):
        colour = _SERIES[name][1]
        marks.append(_Line([place(*point) for point in curve], colour, is_curve=True))
        marks.append(_Text(name, (right - 110 + 76 * index, _TOP - 22), colour))
    return marks


def _write_svg(marks: Sequence[_Line | _Text], stream: IO[bytes]) -> None:
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
        f'font-family="sans-serif" font-size="{_FONT_SIZE}" text-anchor="middle">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for mark in marks:
        if isinstance(mark, _Text):
            place = f'x="{mark.centre[0]:.1f}" y="{mark.centre[1]:.1f}" dy="0.35em"'
            parts.append(f'<text {place} fill="{mark.colour}">{mark.text}</text>')
            continue
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in mark.points)
        pen = f'fill="none" stroke="{mark.colour}" stroke-width="{1 + mark.is_curve}"'
        parts.append(f'<polyline points="{points}" {pen}/>')
        for x, y in mark.points if mark.is_curve else ():
            parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{mark.colour}"/>')
    stream.write("\n".join([*parts, "</svg>\n"]).encode())


def _write_png(marks: Sequence[_Line | _Text], stream: IO[bytes]) -> None:
    from PIL import Image, ImageDraw

    zoom = 2
    image = Image.new("RGB", (_WIDTH * zoom, _HEIGHT * zoom), "white")
    draw = ImageDraw.Draw(image)
    for mark in marks:
        if isinstance(mark, _Text):
            centre = mark.centre[0] * zoom, mark.centre[1] * zoom
            draw.text(centre, mark.text, mark.colour, anchor="mm", font_size=_FONT_SIZE * zoom)
            continue
        points = [(x * zoom, y * zoom) for x, y in mark.points]
        draw.line(points, mark.colour, (1 + mark.is_curve) * zoom)
        for x, y in points if mark.is_curve else ():
            draw.ellipse((x - 3 * zoom, y - 3 * zoom, x + 3 * zoom, y + 3 * zoom), mark.colour)
    image.save(stream, "PNG")
