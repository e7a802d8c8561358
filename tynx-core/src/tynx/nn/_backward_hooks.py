"""Showing a module's hooks the gradients of its inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tynx._engine.tensor import Tensor
from tynx.autograd import Function

_Gradients = tuple[Tensor | None, ...]


class _Tap(Function):
    @staticmethod
    def forward(ctx: Any, listener: Callable[[_Gradients], _Gradients], *tensors: Tensor) -> Any:
        ctx.listener = listener
        ctx.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> _Gradients:
        return None, *ctx.listener(gradients)


def _tracked(values: Sequence[Any]) -> list[int]:
    return [i for i, x in enumerate(values) if isinstance(x, Tensor) and x.requires_grad]


def _tapped(values: Sequence[Any], listener: Callable[[_Gradients], _Gradients]) -> tuple[Any, ...]:
    """The same values. `listener` sees a gradient or None for each, and gives those that go on."""
    places = _tracked(values)

    def relay(gradients: _Gradients) -> _Gradients:
        by_place = dict(zip(places, gradients, strict=True))
        passed = listener(tuple(by_place.get(i) for i in range(count)))
        return tuple(passed[i] for i in places)

    count = len(values)
    taps = dict(zip(places, _Tap.apply(relay, *(values[i] for i in places)), strict=True))
    return tuple(taps.get(i, x) for i, x in enumerate(values))


def call_with_backward_hooks(
    module: Any, hooks: Sequence[Callable[..., Any]], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Run `forward`, so that backward calls each `hook(module, grad_input, grad_output)`."""
    arrived: list[_Gradients] = []
    count, tracked = len(args), bool(_tracked(args))

    def at_inputs(gradients: _Gradients) -> _Gradients:
        grad_output = arrived.pop() if arrived else ()
        for hook in hooks:
            if (changed := hook(module, gradients, grad_output)) is not None:
                gradients = tuple(changed)
        return gradients

    def at_outputs(gradients: _Gradients) -> _Gradients:
        arrived[:] = [gradients]
        if not tracked:
            at_inputs((None,) * count)
        return gradients

    output = module.forward(*_tapped(args, at_inputs), **kwargs)
    if isinstance(output, Tensor):
        return _tapped([output], at_outputs)[0]
    if not isinstance(output, tuple):
        got = type(output).__name__
        raise TypeError(f"a backward hook needs a Tensor or a tuple as the output, got {got}")
    return getattr(output, "_make", tuple)(_tapped(output, at_outputs))
