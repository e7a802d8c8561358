"""Checkpoints: everything that a training run needs to go on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tynx import _random
from tynx._engine.state import committing
from tynx._engine.tensor import Tensor, root_cell
from tynx._saving import objects
from tynx._saving.container import CheckpointError
from tynx._saving.former import realigned
from tynx.nn.module import Module
from tynx.optim import Optimizer
from tynx.optim.lr_scheduler import LRScheduler


def _given(**parts: Any) -> dict[str, Any]:
    for role, part in parts.items():
        if (part is not None or role == "model") and not hasattr(part, "load_state_dict"):
            got = type(part).__name__
            raise TypeError(f"expected a {role} with state_dict and load_state_dict, got a {got}")
    return {role: part for role, part in parts.items() if part is not None}


def _optimized_names(model: Module, optimizer: Optimizer) -> list[str | None]:
    """An optimizer's state goes by position. These names show whether the positions agree."""
    names = {id(param): name for name, param in model.named_parameters()}
    return [names.get(id(param)) for group in optimizer.param_groups for param in group["params"]]


def save_checkpoint(
    path: objects.Target,
    model: Module,
    optimizer: Optimizer | None = None,
    scheduler: LRScheduler | None = None,
    *,
    extra: Any = None,
) -> None:
    """Save a model, its optimizer and scheduler, and the random state, atomically.

    `extra` is anything that `tynx.save` takes, such as the epoch. `load_checkpoint` returns it.
    """
    parts = _given(model=model, optimizer=optimizer, scheduler=scheduler)

    def contents() -> dict[str, Any]:
        state = {role: part.state_dict() for role, part in parts.items()}
        state["classes"] = {role: type(part).__name__ for role, part in parts.items()}
        if optimizer is not None:
            state["optimized"] = _optimized_names(model, optimizer)
        return state | {"random": _random.get_rng_state(), "extra": extra}

    objects.write(contents, path, "checkpoint")


def load_checkpoint(
    path: objects.Source,
    model: Module,
    optimizer: Optimizer | None = None,
    scheduler: LRScheduler | None = None,
    *,
    strict: bool = True,
    random_state: bool = True,
) -> Any:
    """Restore the objects given and the random state, and return the checkpoint's `extra`.

    If anything does not fit, the error lists it all and nothing changes. `strict=False` lets the
    model's keys differ. A file of weights alone, such as PyTorch's state dict, fills the model.
    """
    parts = _given(model=model, optimizer=optimizer, scheduler=scheduler)
    saved, kind = objects.read(path, "cpu")
    if kind != "checkpoint":
        if not isinstance(saved, Mapping) or not all(isinstance(x, Tensor) for x in saved.values()):
            raise CheckpointError(
                f"cannot load {objects.describe(path)}: expected a checkpoint or a state dict, got "
                "something else; open it with tynx.load"
            )
        saved = {"model": _with_tied_weights(saved, model)}
    if optimizer is not None and "optimized" in saved:
        saved |= realigned(saved, model, optimizer, _optimized_names(model, optimizer))
    problems = list(_misfits(saved, parts))
    with committing():
        undo: list[Callable[[], object]] = []
        done = False
        try:
            for role, part in parts.items():
                if role in saved:
                    undo.append(_restorer(part))
                    options = {} if strict or role != "model" else {"strict": False}
                    try:
                        part.load_state_dict(saved[role], **options)
                    except (RuntimeError, ValueError) as error:
                        problems.append(str(error))
            if problems:
                listed = "".join(f"\n- {problem}" for problem in problems)
                raise CheckpointError(f"{objects.describe(path)} does not fit:{listed}")
            if random_state and "random" in saved:
                _random.set_rng_state(saved["random"])
            done = True
        finally:
            for restore in () if done else undo:
                restore()
    return saved.get("extra")


def _misfits(saved: Mapping[str, Any], parts: Mapping[str, Any]) -> Iterator[str]:
    for role, part in parts.items():
        own = type(part).__name__
        if role not in saved:
            yield f"it has no {role} state"
        elif role != "model" and (theirs := saved["classes"][role]) != own:
            yield f"expected the {role} state of {own}, got that of {theirs}"
    if "optimizer" in parts and "optimized" in saved:
        ours, stored = _optimized_names(parts["model"], parts["optimizer"]), saved["optimized"]
        if lacking := [str(name) for name in ours if name not in stored]:
            yield f"its optimizer did not train {', '.join(lacking)}"
        if surplus := [str(name) for name in stored if name not in ours]:
            yield f"its optimizer also trained {', '.join(surplus)}"
        if ours != stored and not lacking and not surplus:
            yield f"expected the optimizer's parameters in the order {ours}, got {stored}"


def _with_tied_weights(weights: Mapping[str, Tensor], model: Module) -> dict[str, Tensor]:
    """Other tools store a weight that has several names under only one of them."""
    own = model.state_dict()
    by_storage = {root_cell(own[k]): value for k, value in weights.items() if k in own}
    tied = {k: by_storage[root_cell(x)] for k, x in own.items() if root_cell(x) in by_storage}
    return tied | dict(weights)


def _restorer(part: Any) -> Callable[[], object]:
    before = _frozen(part.state_dict())
    return lambda: part.load_state_dict(before)


def _frozen(state: Any) -> Any:
    """A state that later writes don't reach. Clones share their buffers, so no data is copied."""
    if isinstance(state, Mapping):
        return {key: _frozen(value) for key, value in state.items()}
    if isinstance(state, list):
        return list(map(_frozen, state))
    return state.detach().clone() if isinstance(state, Tensor) else state
