"""`quantize`, which puts the steps in order and writes the file last."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

import tynx
from tynx.extend import files
from tynx.extend.graph import outside_trace
from tynx_onnx._ir.interface import unknown_name
from tynx_onnx._quantize.calibration import Calibration, Feed, Progress, is_blank, own_feeds
from tynx_onnx._quantize.draft import Array, Draft, opset_of
from tynx_onnx._quantize.folding import fold_channel_affines
from tynx_onnx._quantize.halving import halve
from tynx_onnx._quantize.harm import measure_harm
from tynx_onnx._quantize.layers import Weight, find_weights
from tynx_onnx._quantize.placement import place
from tynx_onnx._quantize.plan import Plan
from tynx_onnx._quantize.rounding import BLOCK, BLOCKS_4, BLOCKS_8, CHANNELS_8, Format, round_weight
from tynx_onnx._quantize.sparing import could_spare, spare_the_worst
from tynx_onnx._quantize.writing import PER_CHANNEL_OPSET, write_nodes
from tynx_onnx._reading.preprocess import preprocess
from tynx_onnx._reading.read import ModelFile, Source
from tynx_onnx._training.model import Model

_OLDEST_OPSETS = {"int8": PER_CHANNEL_OPSET, "int8-dynamic": 11, "int4": 7, "float16": 7}
_MAX_BIAS_CODE = 2.0**29
"""Leaves an int32 sum room for its products."""


class Outcome(NamedTuple):
    quantized: int
    """How many weights."""
    spared: list[str]
    """The weights that could have been quantised, or computed with in integers, and are not."""


def quantize(
    source: Source | Model,
    output: str | os.PathLike[str],
    to: Literal["int8", "int8-dynamic", "int4", "float16"] = "int8",
    calibration: Iterable[Feed] | None = None,
    *,
    keep_float: str | Iterable[str] = (),
    backend: str | None = None,
) -> None:
    """Write a smaller copy of an ONNX file, its bytes, a ModelProto or a `Model`.

    - `to`: "int8" rounds weights and activations, with ranges from `calibration`. "int8-dynamic"
      finds the ranges as it runs. "int4" stores the weights of products in 4-bit blocks, and
      "float16" all weights in 16 bits.
    - `calibration`: typical inputs, each a dict as `Session.run` takes. "int8" needs them. With
      them, each layer's rounding is corrected, and the few that hurt most stay in float.
    - `keep_float`: names or globs of weights or nodes to leave as they are.
    - `backend`: where the calibration runs.

    After any error, `output` is as it was.
    """
    write_quantized(source, output, to, calibration, keep_float, backend, lambda *step: None)


def write_quantized(
    source: Source | Model,
    output: str | os.PathLike[str],
    to: str,
    calibration: Iterable[Feed] | None,
    keep_float: str | Iterable[str],
    backend: str | None,
    progress: Progress,
) -> Outcome:
    if to not in _OLDEST_OPSETS:
        raise ValueError(f"expected a format among {list(_OLDEST_OPSETS)}, got {to!r}")
    if to == "int8" and calibration is None:
        raise ValueError(
            "int8 needs calibration data: pass calibration= some typical inputs, each a dict of "
            'arrays, or choose to="int8-dynamic"'
        )
    check_output(source, output)
    feeds = None if calibration is None else own_feeds(calibration)
    if feeds and to == "int8" and is_blank(feeds):
        raise ValueError("expected typical inputs as calibration data, got only zeros or nothing")
    patterns = [keep_float] if isinstance(keep_float, str) else list(keep_float)
    with outside_trace(), tynx.no_grad():
        draft = _open(source, _OLDEST_OPSETS[to])
        data = None if feeds is None else Calibration(draft, feeds, backend, progress)
        if to == "float16":
            outcome = _to_float16(draft, data, patterns)
        else:
            outcome = _to_integers(draft, to, data, patterns, progress)
    if not outcome.quantized:
        raise ValueError(
            f"{draft.label} has no weights that {to} would make smaller; is it quantised already?"
        )
    draft.write(output)
    return outcome


def check_output(source: Source | Model, output: str | os.PathLike[str]) -> None:
    target = files.destination(output)
    is_file = isinstance(source, str | os.PathLike) and os.path.exists(source)
    if is_file and target.exists() and target.samefile(source):  # type: ignore[arg-type]
        raise ValueError(f"{str(target)!r} is the model itself; write to another file")


def _open(source: Source | Model, oldest_opset: int) -> Draft:
    if isinstance(source, Model):
        with tempfile.TemporaryDirectory() as folder:
            source.save(Path(folder, "model.onnx"))
            draft = _open(Path(folder, "model.onnx"), oldest_opset)
        draft.label = "the model"
        return draft
    with ModelFile(source) as file:
        if opset_of(file.proto) >= oldest_opset:
            return Draft(file)
    with ModelFile(preprocess(source, oldest_opset)) as upgraded:
        upgraded.label = file.label
        return Draft(upgraded)


def _selected(draft: Draft, weights: Sequence[Weight], patterns: list[str]) -> set[Weight]:
    def names(weight: Weight) -> list[str]:
        nodes = [*(layer.node for layer in weight.layers), *weight.lookups]
        return [weight.name, *(node.name for node in nodes if node.name)]

    def selects(pattern: str, name: str) -> bool:
        return name == pattern or name.startswith(f"{pattern}.") or fnmatchcase(name, pattern)

    selected = set()
    for pattern in patterns:
        found = {w for w in weights if any(selects(pattern, name) for name in names(w))}
        if not found:
            raise ValueError(unknown_name("layer", pattern, [weight.name for weight in weights]))
        selected |= found
    if weights and len(selected) == len(weights):
        raise ValueError(f"{patterns} keeps every layer of {draft.label} in float")
    return selected


def _to_float16(draft: Draft, data: Calibration | None, patterns: list[str]) -> Outcome:
    if data:
        data.check()
    kept = _selected(draft, find_weights(draft), patterns)
    return Outcome(*halve(draft, {weight.name for weight in kept}))


def _to_integers(
    draft: Draft, to: str, data: Calibration | None, patterns: list[str], progress: Progress
) -> Outcome:
    if to == "int8":
        fold_channel_affines(draft)
    plan = Plan(draft, to, find_weights(draft))
    kept = _selected(draft, plan.weights, patterns)
    formats = {weight: form for weight in plan.weights if (form := _format(weight, to))}
    chosen = [weight for weight in formats if weight not in kept]
    observed = [weight for weight in chosen if weight.observable] if data else []
    if data and to == "int8":
        _choose_grids(plan, data, kept)
    elif data and not observed:
        data.check()

    floors = _scale_floors(plan, kept) if to == "int8" else {}
    for weight, moments in data.moments(observed) if data else ():
        plan.rounded[weight] = round_weight(weight, formats[weight], moments, floors.get(weight))
        plan.work[weight] = moments.seen * weight.array.size
        progress("rounding weights", len(plan.rounded), len(chosen))
    for weight in chosen:
        if weight not in plan.rounded:
            plan.rounded[weight] = round_weight(weight, formats[weight])
            progress("rounding weights", len(plan.rounded), len(chosen))
    if data and could_spare(plan):
        spare_the_worst(plan, measure_harm(plan, data))

    spared = [
        weight.name
        for weight in formats
        if weight not in plan.rounded or any(x.input in plan.unrounded for x in weight.observable)
    ]
    write_nodes(plan)
    return Outcome(len(plan.rounded), spared)


def _format(weight: Weight, to: str) -> Format | None:
    if to != "int4" or weight.kind == "table":
        return CHANNELS_8
    if weight.kind != "product" or BLOCKS_4.bytes_for(weight) >= weight.array.nbytes:
        return None
    if not weight.lookups:
        return BLOCKS_4
    # Embeddings suffer most from 4 bits. A lookup needs whole blocks.
    return BLOCKS_8 if weight.terms % BLOCK == 0 else CHANNELS_8


def _choose_grids(plan: Plan, data: Calibration, kept: set[Weight]) -> None:
    for weight in plan.weights:
        if weight.observable and weight.array.dtype != np.float32:
            raise ValueError(
                f"int8 needs a float32 model, but {weight.name!r} of {plan.draft.label} is "
                f"{weight.array.dtype}; start from the float32 file, or choose int8-dynamic"
            )
    grids = data.grids(place(plan.draft, plan.weights, kept, ()).grids)
    plan.grids = {name: grid for name, grid in grids.items() if grid}
    plan.unrounded = grids.keys() - plan.grids.keys()


def _scale_floors(plan: Plan, kept: set[Weight]) -> dict[Weight, Array]:
    """For each channel, the least weight scale at which its bias still fits an int32."""
    placement, floors = place(plan.draft, plan.weights, kept, plan.unrounded), {}
    for weight in plan.weights:
        least = [
            np.maximum(np.abs(layer.bias) / _MAX_BIAS_CODE, 1e-30)
            / plan.grids[placement.grids[layer.input]].scale
            for layer in weight.layers
            if layer in placement.layers and layer.bias is not None
        ]
        if least:
            floors[weight] = np.max(least, 0)
    return floors
