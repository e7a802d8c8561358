"""Takes apart the optional primitives that a target has no form for."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tynx.extend import as_device
from tynx.extend.graph import Decomposition, Statement, Value, decompose
from tynx.extend.primitives import PRIMITIVES
from tynx.extend.sizes import evaluate, is_dynamic, same
from tynx_onnx._convert.network import Network, Rewriter, Rule, Stored


def decomposing(is_whole: Callable[[Network, Statement], bool]) -> Rule:
    def rule(rewriter: Rewriter, statement: Statement) -> Statement | None:
        primitive = PRIMITIVES.get(statement.name)
        if not primitive or not primitive.decomposition or statement.name == "random_uniform":
            return None
        if is_whole(rewriter.network, statement):
            return None
        parts = _at_every_size(rewriter.network, statement)
        given = dict(zip(parts.inputs, statement.inputs, strict=True))

        def own(value: Value) -> Value:
            if value.array is not None:
                rewriter.stored[value] = Stored("", value.array, False)
            return given.get(value, value)

        for part in parts.statements:
            rewriter.add(part._replace(inputs=tuple(map(own, part.inputs))))
        return _giving(rewriter, statement, list(map(own, parts.outputs)))

    return rule


def _giving(rewriter: Rewriter, statement: Statement, results: list[Value]) -> Statement:
    """Have these values stand for a statement's results."""
    copies = [
        Statement("reshape", (result,), (output,), {"shape": output.shape}, statement.label)
        for result, output in zip(results, statement.outputs, strict=True)
    ]
    for copy in copies[:-1]:
        rewriter.add(copy)
    return copies[-1]


def _at_every_size(network: Network, statement: Statement) -> Decomposition:
    """A statement's decomposition, which must assume no more of the sizes than the trace has."""
    scope = network.scope
    known = list(scope.guards)
    parts = decompose(statement, as_device(None), as_traced=False)
    added = list(scope.guards)[len(known) :]
    for symbol, size in scope.hints.items() if added else ():
        for other in (size + 1, size + 2, 2 * size, 3 * size):
            alone = scope.hints | {symbol: other}
            together = {name: other if n == size else n for name, n in scope.hints.items()}
            for sizes in (alone, together):
                if all(evaluate(g, sizes) for g in known) and not all(
                    evaluate(g, sizes) for g in added
                ):
                    axis = network.symbols[symbol].name
                    advice = "it can be fixed with shapes= or --shape"
                    raise network.refusal(
                        statement, f"the axis {axis!r} cannot stay dynamic; {advice}"
                    )
    return parts


def recurrent_loop(rewriter: Rewriter, statement: Statement) -> Statement | None:
    """A linear layer for all steps, and then a loop, which each target has as a helper function.

    The loop is a statement named after its cell. `lstm` gives a pair, which `item` takes apart.
    """
    if (
        statement.name != "recurrent"
        or len(statement.inputs) > 7
        or "+" in statement.settings["cell"]
        or same(statement.inputs[0].shape[0], 0)
    ):
        return None
    x, input_weight, hidden_weight, input_bias, hidden_bias, h, c = statement.inputs
    cell, reverse, dtype = statement.settings["cell"], statement.settings["reverse"], x.dtype
    shape = statement.outputs[0].shape
    if reverse:
        x = rewriter.emit("flip", [x], x.shape, dtype, axes=(0,))
    gates = (*x.shape[:2], input_weight.shape[0])
    fed = rewriter.emit("linear", [x, input_weight, input_bias], gates, dtype, transposed=True)
    if cell == "lstm":
        pair = rewriter.emit(cell, [fed, hidden_weight, hidden_bias, h, c], (), dtype)
        y = rewriter.emit("item", [pair], shape, dtype, index=0)
        c = rewriter.emit("item", [pair], c.shape, dtype, index=1)
    else:
        y = rewriter.emit(cell, [fed, hidden_weight, hidden_bias, h], shape, dtype)
    h = rewriter.emit("select", [y], h.shape, dtype, axis=0, index=shape[0] - 1)
    if reverse:
        y = rewriter.emit("flip", [y], shape, dtype, axes=(0,))
    return _giving(rewriter, statement, [y, h, c])


def recurrent_weights(rewriter: Rewriter, statement: Statement) -> Statement | Value | None:
    """Store each direction's weights apart, and with their gates in the order that is used."""
    node = rewriter.network.nodes.get(statement.label)
    if node is None or node.op_type not in ("RNN", "GRU", "LSTM") or not statement.inputs:
        return None
    if is_dynamic(list(statement.settings.values())) or not rewriter.stored.keys() >= set(
        statement.inputs
    ):
        return None
    arrays, settings = (
        [rewriter.stored[value].array for value in statement.inputs],
        statement.settings,
    )
    if statement.name == "concat":
        return rewriter.store(statement.inputs[0], np.concatenate(arrays, settings["axis"]))
    if statement.name == "reshape":
        return rewriter.store(statement.inputs[0], arrays[0].reshape(settings["shape"]))
    if statement.name != "slice":
        return None
    regions = zip(settings["starts"], settings["sizes"], settings["steps"], strict=True)
    keys = tuple(slice(start, start + size * stride, stride) for start, size, stride in regions)
    return rewriter.store(statement.inputs[0], arrays[0][keys])
