"""Drops the `min` and `max` in dynamic sizes that can only ever go one way.

Every Slice clamps its bounds, and that would otherwise fill the code with shape arithmetic.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Callable
from typing import Any, cast

from tynx.extend.sizes import Dim, SizeScope, evaluate, size_max, size_min, source
from tynx_onnx._convert.network import Network

_Range = tuple[float, float]


def tighten_sizes(network: Network) -> None:
    tighten = _Tightener(network.scope)
    for statement in network.statements:
        for value in statement.outputs:
            value.shape = tighten(value.shape)
    network.statements = [
        statement._replace(
            settings={name: tighten(setting) for name, setting in statement.settings.items()}
        )
        for statement in network.statements
    ]


def _admits_zero(scope: SizeScope, symbol: str) -> bool:
    try:
        return all(evaluate(guard, scope.hints | {symbol: 0}) for guard in scope.guards)
    except ZeroDivisionError:
        return False


class _Tightener:
    def __init__(self, scope: SizeScope) -> None:
        self._least = {symbol: int(not _admits_zero(scope, symbol)) for symbol in scope.hints}
        self._symbols = {s: cast(int, Dim({(s,): 1}, n, scope)) for s, n in scope.hints.items()}
        self._done: dict[str, int] = {}

    def __call__(self, setting: Any) -> Any:
        if type(setting) is tuple:
            return tuple(map(self, setting))
        if type(setting) is not Dim:
            return setting
        if setting.source not in self._done:
            self._done[setting.source] = self._rebuilt(_parsed(setting.source))
        return self._done[setting.source]

    def _rebuilt(self, node: Any) -> int:
        if isinstance(node, ast.Name):
            return self._symbols[node.id]
        if isinstance(node, ast.BinOp):
            left, right = self._rebuilt(node.left), self._rebuilt(node.right)
            if isinstance(node.op, ast.FloorDiv):
                return left // right
            return left + right if isinstance(node.op, ast.Add) else left * right
        if not isinstance(node, ast.Call):
            return int(ast.literal_eval(node))
        first, second = map(self._rebuilt, node.args)
        is_min = ast.unparse(node.func) == "min"
        low, high = self._range(_parsed(source(first - second)))
        if low >= 0 or high <= 0:
            return second if (low >= 0) == is_min else first
        return (size_min if is_min else size_max)(first, second)

    def _range(self, node: Any) -> _Range:
        if isinstance(node, ast.Name):
            return self._least[node.id], math.inf
        if isinstance(node, ast.Call):
            pick: Callable[..., float] = min if ast.unparse(node.func) == "min" else max
            low, high = map(pick, *map(self._range, node.args))
            return low, high
        if not isinstance(node, ast.BinOp):
            return ast.literal_eval(node), ast.literal_eval(node)
        left, right = self._range(node.left), self._range(node.right)
        if isinstance(node.op, ast.Add):
            return left[0] + right[0], left[1] + right[1]
        if isinstance(node.op, ast.Mult):
            corners = [a * b if a and b else 0 for a in left for b in right]
        elif right[0] == right[1]:
            corners = [a // right[0] if math.isfinite(a) else a * right[0] for a in left]
        else:
            corners = [0 if min(left[0], right[0]) >= 0 else -math.inf, math.inf]
        return min(corners), max(corners)


def _parsed(expression: str) -> ast.expr:
    return ast.parse(expression, mode="eval").body
