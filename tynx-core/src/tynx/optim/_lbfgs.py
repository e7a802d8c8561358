"""L-BFGS."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from tynx._engine.state import enable_grad, no_grad
from tynx._engine.tensor import Tensor
from tynx._engine.tracing import graph_break
from tynx._ops.creation import zeros_like
from tynx.nn.utils import parameters_to_vector, vector_to_parameters
from tynx.optim._line_search import Trial, strong_wolfe
from tynx.optim._options import expect_number
from tynx.optim.optimizer import Optimizer, Options


class _Objective:
    """The closure, as a function of all the parameters in one vector."""

    def __init__(self, closure: Callable[[], Any], params: list[Tensor]) -> None:
        self._closure, self._params = closure, params
        self.calls = 0

    def here(self) -> tuple[Any, Tensor]:
        with enable_grad():
            loss = self._closure()
        self.calls += 1
        gradients = (zeros_like(x) if x.grad is None else x.grad for x in self._params)
        return loss, parameters_to_vector(gradients)

    def search(self, start: Trial, direction: Tensor, step: float, group: Options) -> Trial:
        origin = parameters_to_vector(self._params)

        def attempt(step: float) -> Trial:
            vector_to_parameters(origin + step * direction, self._params)
            loss, gradient = self.here()
            return Trial(step, float(loss), float(gradient @ direction), gradient)

        least_width = 1e-9 / _largest(direction)
        try:
            return strong_wolfe(attempt, start, step, least_width, group["max_eval"] - self.calls)
        finally:
            vector_to_parameters(origin, self._params)


def _largest(vector: Tensor) -> float:
    return float(vector.abs().max())


def _remember(state: dict[str, Any], gradient: Tensor, limit: int) -> None:
    """Add the last step, and the change of gradient over it, if they show positive curvature."""
    change, move = gradient - state["prev_flat_grad"], state["d"] * state["t"]
    curvature = change @ move
    if curvature > 1e-10:
        for name, value in (("old_dirs", change), ("old_stps", move), ("ro", 1 / curvature)):
            state[name] = [*state[name], value][-limit:]
        state["H_diag"] = curvature / (change @ change)


def _direction(state: dict[str, Any], gradient: Tensor) -> Tensor:
    """The two-loop recursion."""
    history: list[tuple[Tensor, Tensor, Tensor]]
    history = list(zip(state["old_dirs"], state["old_stps"], state["ro"], strict=True))
    direction: Tensor = -gradient
    shares = []
    for change, move, inverse in reversed(history):
        shares.append(move @ direction * inverse)
        direction = direction - shares[-1] * change
    scale: Tensor | float = state["H_diag"]
    direction = direction * scale
    for change, move, inverse in history:
        direction = direction + (shares.pop() - change @ direction * inverse) * move
    return direction


class LBFGS(Optimizer):
    """Limited-memory BFGS, for one group. `step` needs a closure, which it calls several times.

    A step decides by the loss's value, so it is never captured; a compiled closure is.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        options: dict[str, Any] = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
        }
        super().__init__(params, options)

    def _check(self, group: Options) -> None:
        for name in ("lr", "max_iter", "max_eval"):
            expect_number(self, name, group[name])
        if group["history_size"] < 1 or group["line_search_fn"] not in (None, "strong_wolfe"):
            raise ValueError(
                'LBFGS: expected a history_size of 1 or more, and None or "strong_wolfe" as '
                f"line_search_fn; got {group['history_size']} and {group['line_search_fn']!r}"
            )

    def add_param_group(self, param_group: Options) -> None:
        """Set the one group."""
        if self.param_groups:
            raise ValueError("LBFGS: expected one group of parameters, got a second")
        super().add_param_group(param_group)

    @no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take up to `max_iter` steps, and return the loss from before them."""
        if closure is None:
            raise TypeError("LBFGS.step: expected a closure that computes the loss and gradients")
        graph_break("a step of LBFGS; compile its closure instead")
        (group,) = self.param_groups
        objective, state = _Objective(closure, group["params"]), self.state[group["params"][0]]
        if not state.get("n_iter"):
            state.update(func_evals=0, n_iter=0, old_dirs=[], old_stps=[], ro=[], H_diag=1)
        first, gradient = objective.here()
        if not _largest(gradient) <= group["tolerance_grad"]:
            self._descend(objective, state, float(first), gradient)
        state["func_evals"] += objective.calls
        return first

    def _descend(
        self, objective: _Objective, state: dict[str, Any], loss: float, gradient: Tensor
    ) -> None:
        (group,) = self.param_groups
        params, least = group["params"], group["tolerance_change"]
        for remaining in reversed(range(group["max_iter"])):
            step = group["lr"]
            if state["n_iter"]:
                _remember(state, gradient, group["history_size"])
            else:
                step *= min(1, 1 / float(gradient.abs().sum()))
            direction = _direction(state, gradient)
            state["n_iter"] += 1
            state.update(d=direction, t=step, prev_flat_grad=gradient, prev_loss=loss)
            start = Trial(0, loss, float(gradient @ direction), gradient)
            if start.slope > -least:
                return
            if group["line_search_fn"]:
                step, loss, _, gradient = objective.search(start, direction, step, group)
                state["t"] = step
            vector_to_parameters(parameters_to_vector(params) + step * direction, params)
            if remaining and not group["line_search_fn"]:
                result, gradient = objective.here()
                loss = float(result)
            if (
                objective.calls >= group["max_eval"]
                or _largest(gradient) <= group["tolerance_grad"]
                or _largest(direction) * step <= least
                or abs(loss - start.loss) < least
            ):
                return
