"""Takes apart the optional primitives that a target has no form for."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tynx._capture.lowering import decomposed
from tynx._capture.program import Program, Value
from tynx._devices import as_device
from tynx._dim import evaluate, is_dynamic, same
from tynx._primitives import PRIMITIVES
from tynx.backend import Spec
from tynx_onnx._convert.network import Network, Rewriter, Rule, Stored
from tynx_onnx._traced import Step


def decomposing(is_whole: Callable[[Network, Step], bool]) -> Rule:
    def rule(rewriter: Rewriter, step: Step) -> Step | None:
        primitive = PRIMITIVES.get(step.name)
        if not primitive or not primitive.decomposition or step.name == "random_uniform":
            return None
        if is_whole(rewriter.network, step):
            return None
        program = _at_every_size(rewriter.network, step)
        given = dict(zip(program.inputs, step.inputs, strict=True))

        def own(value: Value) -> Value:
            if value.array is not None:
                rewriter.stored[value] = Stored("", value.array, False)
            return given.get(value, value)

        for op in program.ops:
            inputs = tuple(map(own, op.inputs))
            rewriter.add(Step(op.primitive.name, inputs, op.outputs, op.settings, step.label))
        return _giving(rewriter, step, list(map(own, program.outputs)))

    return rule


def _giving(rewriter: Rewriter, step: Step, results: list[Value]) -> Step:
    """Have these values stand for a step's results."""
    copies = [
        Step("reshape", (result,), (output,), {"shape": output.shape}, step.label)
        for result, output in zip(results, step.outputs, strict=True)
    ]
    for copy in copies[:-1]:
        rewriter.add(copy)
    return copies[-1]


def _at_every_size(network: Network, step: Step) -> Program:
    """A step's decomposition, which must assume no more of the sizes than the trace has."""
    scope, specs = network.scope, [Spec(value.shape, value.dtype) for value in step.inputs]
    known = list(scope.guards)
    program = decomposed(PRIMITIVES[step.name], specs, step.settings, as_device(None))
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
                    raise network.refusal(step, f"the axis {axis!r} cannot stay dynamic; {advice}")
    return program


def recurrent_loop(rewriter: Rewriter, step: Step) -> Step | None:
    """A linear layer for all steps, and then a loop, which each target has as a helper function.

    The loop is a step named after its cell. `lstm` gives a pair, which `item` steps take apart.
    """
    if step.name != "recurrent" or len(step.inputs) > 7 or same(step.inputs[0].shape[0], 0):
        return None
    x, input_weight, hidden_weight, input_bias, hidden_bias, h, c = step.inputs
    cell, reverse, dtype = step.settings["cell"], step.settings["reverse"], x.dtype
    shape = step.outputs[0].shape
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
    return _giving(rewriter, step, [y, h, c])


def recurrent_weights(rewriter: Rewriter, step: Step) -> Step | Value | None:
    """Store each direction's weights apart, and with their gates in the order that is used."""
    node = rewriter.network.nodes.get(step.label)
    if node is None or node.op_type not in ("RNN", "GRU", "LSTM") or not step.inputs:
        return None
    if is_dynamic(list(step.settings.values())) or not rewriter.stored.keys() >= set(step.inputs):
        return None
    arrays, settings = [rewriter.stored[value].array for value in step.inputs], step.settings
    if step.name == "concat":
        return rewriter.store(step.inputs[0], np.concatenate(arrays, settings["axis"]))
    if step.name == "reshape":
        return rewriter.store(step.inputs[0], arrays[0].reshape(settings["shape"]))
    if step.name != "slice":
        return None
    regions = zip(settings["starts"], settings["sizes"], settings["steps"], strict=True)
    keys = tuple(slice(start, start + size * stride, stride) for start, size, stride in regions)
    return rewriter.store(step.inputs[0], arrays[0][keys])
