"""Pictures of how a model does on some data, through matplotlib."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tynx.extend import files
from tynx_onnx._commands.feeds import Array

_FORMATS = (".png", ".svg", ".pdf")
# A class called "$5 to $10" is no formula, and stays text in an SVG.
_STYLE = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}
_MOST_ROWS, _MOST_PANELS, _MOST_POINTS = 30, 9, 5000
_NAME_LENGTH = 30


def check_format(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"--plot: expected a .png, .svg or .pdf file, got {str(path)!r}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError("--plot needs the extra tynx[plot]: pip install matplotlib")


def save(path: Path, draw: Callable[[Any], None], title: str) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(dpi=150, layout="constrained")
        draw(figure)
        figure.suptitle(title, wrap=True)
        with files.replacing(path) as stream:
            figure.savefig(stream, format=path.suffix[1:].lower())


def _label(name: str) -> str:
    printable = "".join(each if each.isprintable() else " " for each in name)
    return printable if len(name) <= _NAME_LENGTH else printable[: _NAME_LENGTH - 1] + "…"


def _grid(figure: Any, counts: Array, rows: Sequence[str], columns: Sequence[str]) -> Any:
    """Counts in cells that are shaded by their share of the row."""
    figure.set_size_inches(4.5 + 0.4 * len(columns), 3.2 + 0.35 * len(rows))
    axes, shares = figure.subplots(), counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    axes.set_xticks(range(len(columns)), map(_label, columns), rotation=45, ha="right")
    axes.set_yticks(range(len(rows)), map(_label, rows))
    for row, column in np.argwhere(counts):
        ink = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=ink, size=9)
    return axes


def _worst(mistakes: Array) -> Array:
    return np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_ROWS])


def confusion(figure: Any, targets: Array, guesses: Array, names: Sequence[str]) -> None:
    met = np.union1d(targets, guesses)
    wrong = np.r_[targets[targets != guesses], guesses[targets != guesses]]
    kept = met[_worst(np.bincount(wrong, minlength=len(names))[met])]
    labels = [names[each] for each in kept] + ["all others"] * (len(kept) < len(met))
    places = np.full(len(names), len(kept))
    places[kept] = range(len(kept))
    counts = np.zeros((len(labels), len(labels)), np.int64)
    np.add.at(counts, (places[targets], places[guesses]), 1)
    _grid(figure, counts, labels, labels).set(xlabel="predicted", ylabel="true")


def label_outcomes(figure: Any, counts: Array, names: Sequence[str]) -> None:
    kept = _worst(counts[:, 1] + counts[:, 2])
    outcomes = ["found", "missed", "false alarm", "rightly absent"]
    axes = _grid(figure, counts[kept], [names[each] for each in kept], outcomes)
    if len(kept) < len(names):
        axes.set_ylabel(f"the {len(kept)} of {len(names)} labels with the most mistakes")


def scatter(figure: Any, x: Array, y: Array, names: Sequence[str], cosines: bool = False) -> None:
    """Predictions against targets, in a panel for each column."""
    panels = min(len(names), _MOST_PANELS)
    across, down = min(panels, 3), math.ceil(panels / 3)
    figure.set_size_inches(1.5 + 4.5 * across, 4.8 * down)
    for column, name in enumerate(map(_label, names[:panels])):
        axes = figure.add_subplot(down, across, column + 1)
        axes.scatter(x[:, column], y[:, column], s=12, alpha=0.6, rasterized=len(x) > _MOST_POINTS)
        axes.set(xlabel=name, ylabel="cosine similarity" if cosines else f"predicted {name}")
        if not cosines:
            axes.axline((x[0, column],) * 2, slope=1, color="grey", linewidth=1)


def similarities(figure: Any, own: Array, rivals: Array) -> None:
    axes, bins = figure.subplots(), np.linspace(np.r_[own, rivals].min() - 0.01, 1.001, 40)
    axes.hist(own, bins, alpha=0.6, label="with its own pair")
    axes.hist(rivals, bins, alpha=0.6, label="with the nearest other text")
    axes.set(xlabel="a first text's cosine similarity", ylabel="texts")
    axes.legend()


def masks(figure: Any, images: Array, true: Array, guesses: Array, names: Sequence[str]) -> None:
    """Each image bare, under its mask and under the model's."""
    from matplotlib import colormaps
    from matplotlib.patches import Patch

    colours = colormaps["tab10" if len(names) <= 10 else "tab20"]
    tints = colours(np.arange(len(names)) % colours.N, alpha=0.55)
    figure.set_size_inches(max(2 * len(images), 4) + 1.5, 6.5)
    panels, (height, width) = figure.subplots(3, len(images), squeeze=False), true.shape[1:]
    for column, image in enumerate(map(_viewable, images)):
        for axes, mask in zip(
            panels[:, column], (None, true[column], guesses[column]), strict=True
        ):
            under = image if mask is None else np.atleast_3d(image).mean(2)
            axes.imshow(under, cmap="gray", extent=(0, width, height, 0))
            if mask is not None:
                tinted = tints[mask.clip(0)] * (mask >= 0)[..., None]
                axes.imshow(tinted, extent=(0, width, height, 0), interpolation="nearest")
            axes.set(xticks=[], yticks=[])
    for axes, title in zip(panels[:, 0], ("image", "true", "predicted"), strict=True):
        axes.set_ylabel(title)
    shown = np.union1d(true[true >= 0], guesses)[: colours.N]
    patches = [Patch(color=tints[each]) for each in shown]
    figure.legend(patches, [_label(names[each]) for each in shown], loc="outside center right")


def _viewable(image: Array) -> Array:
    """A model's input, whatever its layout and its normalisation."""
    pixels = np.atleast_3d(image).astype(np.float32)
    pixels = np.moveaxis(pixels, 0, 2) if pixels.shape[0] < min(pixels.shape[1:]) else pixels
    pixels = pixels[..., :3] if pixels.shape[2] > 2 else pixels[..., 0]
    viewable: Array = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
    return viewable
