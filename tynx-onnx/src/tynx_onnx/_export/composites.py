"""Functions that are several primitives in tynx, and one operator in ONNX.

A printer takes the function's own arguments, after the writer and the first result. It returns None
for a call that the operator does not cover, whose primitives are then printed.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tynx.extend.graph import Composite, Value
from tynx.extend.sizes import is_dynamic, same
from tynx_onnx._export.arithmetic import reduce
from tynx_onnx._export.writer import Printer, Writer

PRINTERS: dict[str, Printer] = {}

# ONNX Runtime has most of these operators for no other dtype.
_USUAL = ("float32", "float16")


def print_function(write: Writer, call: Composite) -> str | Sequence[str] | None:
    printer, y = PRINTERS[call.name], call.results[0]
    try:
        bound = inspect.signature(printer).bind(write, y, *call.args, **call.kwargs)
    except TypeError:
        return None
    x = bound.arguments.get("input", y)
    if not isinstance(x, Value) or (x.dtype != y.dtype and y.dtype != "bool"):
        return None
    return printer(*bound.args, **bound.kwargs)


def _prints(name: str, since: int = 1, any_dtype: bool = False) -> Callable[[Printer], Printer]:
    def register(printer: Printer) -> Printer:
        def guarded(write: Writer, y: Value, *args: Any, **kwargs: Any) -> Any:
            applies = write.opset >= since and (any_dtype or y.dtype in _USUAL)
            return printer(write, y, *args, **kwargs) if applies else None

        vars(guarded)["__wrapped__"] = printer
        PRINTERS[name] = guarded
        return printer

    return register


def _plain(op_type: str, write: Writer, y: Value, input: Value, inplace: bool = False) -> str:
    return write(op_type, input)


for _op_type in ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cosh", "Reciprocal"):
    _prints(_op_type.lower())(partial(_plain, _op_type))
for _op_type in ("Selu", "Sign", "Sinh", "Softsign", "Tan"):
    _prints(_op_type.lower())(partial(_plain, _op_type))
_prints("hardswish", since=14)(partial(_plain, "HardSwish"))
_prints("mish", since=18)(partial(_plain, "Mish"))


@_prints("hardsigmoid")
def _hardsigmoid(write: Writer, y: Value, input: Value, inplace: bool = False) -> str:
    return write("HardSigmoid", input, alpha=1 / 6)


@_prints("leaky_relu")
def _leaky_relu(
    write: Writer, y: Value, input: Value, negative_slope: float = 0.01, inplace: bool = False
) -> str:
    return write("LeakyRelu", input, alpha=float(negative_slope))


@_prints("elu")
def _elu(write: Writer, y: Value, input: Value, alpha: float = 1.0, inplace: bool = False) -> str:
    return write("Elu", input, alpha=float(alpha))


@_prints("celu")
def _celu(
    write: Writer, y: Value, input: Value, alpha: float = 1.0, inplace: bool = False
) -> str | None:
    return write("Celu", input, alpha=float(alpha)) if y.dtype == "float32" else None


@_prints("prelu")
def _prelu(write: Writer, y: Value, input: Value, weight: Value) -> str | None:
    if len(weight.shape) != 1 or not y.shape or weight.dtype != y.dtype:
        return None
    spatial = range(1, len(y.shape) - 1)
    return write(
        "PRelu", input, write("Unsqueeze", weight, write.sizes(spatial)) if spatial else weight
    )


@_prints("softplus")
def _softplus(
    write: Writer, y: Value, input: Value, beta: float = 1.0, threshold: float = 20.0
) -> str | None:
    return write("Softplus", input) if beta == 1 and threshold >= 20 else None


@_prints("clamp", any_dtype=True)
def _clamp(write: Writer, y: Value, input: Value, min: Any = None, max: Any = None) -> str | None:
    bounds = (min, max)
    if y.dtype == "bool" or any(isinstance(bound, Value) or bound != bound for bound in bounds):
        return None
    # A bound that is left out is the greatest finite number, which would clip an infinity.
    if y.dtype.is_floating_point:
        bounds = (-np.inf if min is None else min, np.inf if max is None else max)
    return write("Clip", input, *("" if b is None else write.number(b, y.dtype) for b in bounds))


@_prints("hardtanh", any_dtype=True)
def _hardtanh(
    write: Writer,
    y: Value,
    input: Value,
    min_val: float = -1.0,
    max_val: float = 1.0,
    inplace: bool = False,
) -> Any:
    return _clamp(write, y, input, min_val, max_val)


def _triangle(upper: int, write: Writer, y: Value, input: Value, diagonal: int = 0) -> str:
    return write("Trilu", input, write.number(diagonal), upper=upper)


_prints("tril", since=14)(partial(_triangle, 0))
_prints("triu", since=14)(partial(_triangle, 1))


@_prints("repeat", any_dtype=True)
def _repeat(write: Writer, y: Value, input: Value, *repeats: Any) -> str:
    counts = repeats[0] if isinstance(repeats[0], tuple) else repeats
    added = range(len(counts) - len(input.shape))
    whole = write("Unsqueeze", input, write.sizes(added)) if added else input
    return write("Tile", whole, write.sizes(counts))


@_prints("topk")
def _topk(
    write: Writer,
    y: Value,
    input: Value,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
) -> list[str] | None:
    if not input.shape:
        return None
    return write.many(2, "TopK", input, write.sizes([k]), axis=dim, largest=int(largest))


def _reduced(
    op_type: str, write: Writer, y: Value, input: Value, dim: Any, keepdim: bool = False
) -> str | None:
    if not input.shape or dim == ():
        return None
    axes = range(len(input.shape)) if dim is None else dim if isinstance(dim, tuple) else [dim]
    return reduce(op_type, write, y, input, list(axes), keepdim)


_prints("logsumexp")(partial(_reduced, "ReduceLogSumExp"))


@_prints("norm")
def _norm(
    write: Writer, y: Value, input: Value, p: Any = "fro", dim: Any = None, keepdim: bool = False
) -> str | None:
    op_type = {1: "ReduceL1", 2: "ReduceL2", "fro": "ReduceL2"}.get(p)
    return op_type and _reduced(op_type, write, y, input, dim, keepdim)


@_prints("einsum")
def _einsum(write: Writer, y: Value, equation: Any, *operands: Any) -> str | None:
    plain = all(isinstance(x, Value) and x.dtype == y.dtype for x in operands)
    if not plain or not isinstance(equation, str) or "->" not in equation or "." in equation:
        return None
    return write("Einsum", *operands, equation=equation.replace(" ", ""))


@_prints("pad", any_dtype=True)
def _pad(
    write: Writer, y: Value, input: Value, pad: Any, mode: str = "constant", value: Any = None
) -> str | None:
    modes = {"reflect": "reflect", "replicate": "edge"} | (
        {"circular": "wrap"} if write.opset > 18 else {}
    )
    if mode not in modes or is_dynamic(pad) or min(pad) < 0:
        return None
    untouched = [0] * (len(input.shape) - len(pad) // 2)
    amounts = [*untouched, *pad[-2::-2], *untouched, *pad[::-2]]
    return write("Pad", input, write.sizes(amounts), mode=modes[mode])


@_prints("pixel_shuffle")
def _pixel_shuffle(write: Writer, y: Value, input: Value, upscale_factor: int) -> str | None:
    if len(input.shape) != 4:
        return None
    return write("DepthToSpace", input, blocksize=upscale_factor, mode="CRD")


@_prints("interpolate")
def _interpolate(
    write: Writer,
    y: Value,
    input: Value,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> str | None:
    if antialias or mode == "area":
        return None
    how = {"mode": "cubic" if mode == "bicubic" else "linear"}
    if mode.startswith("nearest"):
        how = {"nearest_mode": "floor" if mode == "nearest" else "round_prefer_ceil"}
    grid = "align_corners" if align_corners else "asymmetric" if mode == "nearest" else "half_pixel"
    how["coordinate_transformation_mode"] = grid
    if scale_factor is None or recompute_scale_factor or align_corners:
        return write("Resize", input, "", "", write.sizes(y.shape), **how)
    factors = np.broadcast_to(scale_factor, len(y.shape) - 2)
    if (factors.astype(np.float32) != factors).any():
        return None  # Rounding the factor to float32 could change the size.
    return write("Resize", input, "", write.constant([1, 1, *factors], "float32"), **how)


def _affine(write: Writer, y: Value, size: int, weight: Any, bias: Any) -> list[Any]:
    pairs = (weight, 1), (bias, 0)
    return [given or write.constant(np.full(size, fill), y.dtype) for given, fill in pairs]


@_prints("instance_norm")
def _instance_norm(
    write: Writer,
    y: Value,
    input: Value,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> str | None:
    if not use_input_stats or is_dynamic(y.shape[1]):
        return None
    affine = _affine(write, y, y.shape[1], weight, bias)
    return write("InstanceNormalization", input, *affine, epsilon=float(eps))


@_prints("group_norm")
def _group_norm(
    write: Writer,
    y: Value,
    input: Value,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> str | None:
    if is_dynamic(y.shape[1]):
        return None
    if write.opset >= 21:
        affine = _affine(write, y, y.shape[1], weight, bias)
        return write(
            "GroupNormalization", input, *affine, epsilon=float(eps), num_groups=num_groups
        )
    # The form that runtimes recognise as group norm.
    groups = write("Reshape", input, write.sizes([0, num_groups, -1]))
    neutral = _affine(write, y, num_groups, None, None)
    normal = write("InstanceNormalization", groups, *neutral, epsilon=float(eps))
    result, spatial = write("Reshape", normal, write("Shape", input)), range(1, len(y.shape) - 1)
    for op_type, values in (("Mul", weight), ("Add", bias)):
        if values is not None:
            column = write("Unsqueeze", values, write.sizes(spatial)) if spatial else values
            result = write(op_type, result, column)
    return result


@_prints("rms_norm", since=23)
def _rms_norm(
    write: Writer,
    y: Value,
    input: Value,
    normalized_shape: Any,
    weight: Any = None,
    eps: Any = None,
) -> str | None:
    if weight is None or not same(weight.shape, y.shape[-len(weight.shape) :]):
        return None
    eps = np.finfo(str(y.dtype)).eps if eps is None else eps
    return write("RMSNormalization", input, weight, axis=-len(weight.shape), epsilon=float(eps))
