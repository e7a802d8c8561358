"""WGSL for each pointwise operation, as a template in which {0}, {1} … are the operands."""

from __future__ import annotations

import functools

from ._dtypes import FORMS, PAIR

_COMMON = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "neg": "-{0}",
    "abs": "abs({0})",
    "maximum": "max({0}, {1})",
    "minimum": "min({0}, {1})",
    "eq": "u32({0} == {1})",
    "lt": "u32(({0}) < ({1}))",
    "le": "u32({0} <= {1})",
    "precedes": "u32(({0}) < ({1}))",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "bitwise_not": "~{0}",
    "where": "select({2}, {1}, {0} != 0u)",
    # Whether {0} is the extreme {1} of its row.
    "attains": "u32({0} == {1})",
}
_FLOAT = {
    **{name: f"{name}_FLOAT({{0}})" for name in ("exp", "log", "log1p", "expm1", "tanh", "erf")},
    **{
        name: f"{name}_FLOAT({{0}}, {{1}})"
        for name in ("maximum", "minimum", "pow", "atan2", "rem")
    },
    **{
        name: f"u32(ordered_FLOAT({{0}}, {{1}}) & (({{0}}) {operator} ({{1}})))"
        for name, operator in (("eq", "=="), ("lt", "<"), ("le", "<="))
    },
    "sigmoid": "sigmoid_FLOAT({0})",
    "div": "{0} / {1}",
    "sqrt": "select(sqrt({0}), nan_FLOAT(), {0} < 0.0)",
    "refined_div": "refined_div({0}, {1})",
    "refined_sqrt": "refined_sqrt({0})",
    "floor": "floor({0})",
    "round": "round_FLOAT({0})",
    "sin": "shifted_sine_FLOAT(abs({0}), 2u * u32(has_sign_FLOAT({0})))",
    "cos": "shifted_sine_FLOAT(abs({0}), 1u)",
    "precedes": "u32(precedes_FLOAT({0}, {1}))",
    "attains": "u32(is_nan_FLOAT({0}) | ({0} == {1}))",
    "relu": "select(select(0.0, {0}, {0} > 0.0), {0}, is_nan_FLOAT({0}))",
    "relu_backward": "select(0.0, {0}, !is_nan_FLOAT({1}) & ({1} > 0.0))",
    "gelu none": "{0} * normal_cdf_FLOAT({0})",
    "gelu tanh": "{0} * cubic_cdf_FLOAT({0})",
    "gelu_backward none": "{0} * gelu_slope_FLOAT({1})",
    "gelu_backward tanh": "{0} * cubic_gelu_slope_FLOAT({1})",
}
_SIGNED = {
    "dot_bytes": "dot4I8Packed(bitcast<u32>({0}), bitcast<u32>({1}))",
    "div": "div_int32({0}, {1})",
    "rem": "rem_int32({0}, {1})",
    "shift_left": "select(0, {0} << (bitcast<u32>({1}) & 31u), bitcast<u32>({1}) <= 31u)",
    "shift_right": "{0} >> min(bitcast<u32>({1}), 31u)",
}
_UNSIGNED = {
    "neg": "0u - {0}",
    "abs": "{0}",
    "div": "{0} / {1}",
    "rem": "{0} % {1}",
    "shift_left": "select(0u, {0} << ({1} & 31u), {1} <= 31u)",
    "shift_right": "select(0u, {0} >> ({1} & 31u), {1} <= 31u)",
}
_PAIRS = {
    "add": "add64({0}, {1})",
    "sub": "sub64({0}, {1})",
    "mul": "mul64({0}, {1})",
    "neg": "sub64(vec2(0u), {0})",
    "maximum": "select({0}, {1}, less_DTYPE({0}, {1}))",
    "minimum": "select({1}, {0}, less_DTYPE({0}, {1}))",
    **dict.fromkeys(("eq", "attains"), "u32(all({0} == {1}))"),
    **dict.fromkeys(("lt", "precedes"), "u32(less_DTYPE({0}, {1}))"),
    "le": "u32(!less_DTYPE({1}, {0}))",
    "shift_left": "shift_left64({0}, {1})",
    "shift_right": "shift_right_DTYPE({0}, {1})",
}
_BY_KIND = {"f": _FLOAT, "i": _SIGNED, "u": _UNSIGNED, "b": {"bitwise_not": "{0} ^ 1u"}}
_BY_DTYPE = {
    "int64": {
        **_PAIRS,
        "abs": "abs64({0})",
        "div": "div_int64({0}, {1})",
        "rem": "rem_int64({0}, {1})",
    },
    "uint64": {
        **_PAIRS,
        "abs": "{0}",
        "div": "divide64({0}, {1}).xy",
        "rem": "divide64({0}, {1}).zw",
    },
}

PREDICATES = {"eq", "lt", "le", "precedes", "attains"}
_STAY_IN_RANGE = {"where", "maximum", "minimum", "relu", "relu_backward", *PREDICATES}


@functools.cache
def template(name: str, dtype: str) -> str:
    form = FORMS[dtype]
    code = _BY_DTYPE.get(dtype, _BY_KIND[form.kind]).get(name) or _COMMON[name]
    code = code.replace("FLOAT", form.wgsl).replace("DTYPE", dtype)
    return code if name in _STAY_IN_RANGE else form.narrow.format(code)


@functools.cache
def cast_template(source: str, target: str) -> str:
    old, new = FORMS[source], FORMS[target]
    if new.kind == "b":
        zero = "vec2(0u)" if old.wgsl == PAIR else f"{old.wgsl}(0)"
        nan = f" | is_nan_{old.wgsl}({{0}})" if old.kind == "f" else ""
        return f"u32(any({{0}} != {zero}){nan})"
    if old.wgsl == new.wgsl:
        code = "{0}"
    elif old.wgsl == PAIR:
        code = f"{new.wgsl}_from_{source}({{0}})" if new.kind == "f" else f"{new.wgsl}({{0}}.x)"
    elif new.wgsl == PAIR and old.kind == "f":
        code = f"uint64_from_{old.wgsl}({{0}})"
    elif new.wgsl == PAIR:
        code = "bitcast<vec2<u32>>(vec2({0}, {0} >> 31u))" if old.kind == "i" else "vec2({0}, 0u)"
    elif old.kind == "f" and new.kind == "u" and new.bits < 32:
        code = "u32(i32({0}))"  # Wrap a negative number, as CPUs do.
    else:
        code = f"{new.wgsl}({{0}})"
    return new.narrow.format(code)
