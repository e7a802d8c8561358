"""The functions that open a model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, overload

from tynx_onnx._reading.read import Source
from tynx_onnx._runtime.session import Session
from tynx_onnx._training.model import Model


@overload
def load(
    source: Source,
    *,
    trainable: Literal[False] | None = None,
    backend: str | None = None,
    simplify: bool = True,
    outputs: str | Iterable[str] | None = None,
    batch: Literal["dynamic"] | None = None,
    sequence: Literal["dynamic"] | None = None,
) -> Session: ...


@overload
def load(
    source: Source,
    *,
    trainable: Literal[True] | str | Iterable[str],
    backend: str | None = None,
    simplify: bool = True,
    outputs: str | Iterable[str] | None = None,
    batch: Literal["dynamic"] | None = None,
    quantized: Literal["freeze", "train"] = "freeze",
    initializer_names: Mapping[str, str] | None = None,
    sequence: Literal["dynamic"] | None = None,
    expose: str | Iterable[str] = (),
    recompute: bool = False,
) -> Model: ...


def load(
    source: Source,
    *,
    trainable: bool | str | Iterable[str] | None = None,
    backend: str | None = None,
    simplify: bool = True,
    outputs: str | Iterable[str] | None = None,
    batch: Literal["dynamic"] | None = None,
    quantized: Literal["freeze", "train"] = "freeze",
    initializer_names: Mapping[str, str] | None = None,
    sequence: Literal["dynamic"] | None = None,
    expose: str | Iterable[str] = (),
    recompute: bool = False,
) -> Session | Model:
    """Open an ONNX file, its bytes or a ModelProto: as a `Session`, or as a `Model` that trains.

    - `trainable="auto"` makes the file's real weights the parameters. Names, globs or layer names
      choose them instead.
    - `outputs` names tensors of the graph to return in place of the file's outputs. What they don't
      need is dropped.
    - `batch="dynamic"` lifts a batch size that the file fixes at 1, or names the node that
      prevents it.
    - `quantized="train"` trains quantised weights too, through float master copies.
    - `initializer_names` maps names in the file to the names that their parameters get.
    - `sequence="dynamic"` lifts a fixed size of the inputs' second axis.
    - `expose` names inner tensors that a call returns after the file's outputs, and `save` doesn't.
    - `recompute=True` keeps few activations for backward, and computes the rest again.
    """
    options: dict[str, Any] = {"simplify": simplify, "outputs": outputs, "batch": batch}
    options["sequence"] = sequence
    for_training: dict[str, Any] = {"quantized": quantized, "initializer_names": initializer_names}
    for_training |= {"expose": expose, "recompute": recompute}
    if trainable is None or trainable is False:
        for name, value in for_training.items():
            if value and value != "freeze":
                raise ValueError(
                    f'{name}={value!r} is for a model that trains; add trainable="auto"'
                )
        return Session(source, backend=backend, **options)
    options |= for_training
    return Model(source, "auto" if trainable is True else trainable, backend=backend, **options)


def load_onnx(
    source: Source, backend: str | None = None, *, simplify: bool = True
) -> Callable[[Sequence[Any]], list[Any]]:
    """Open an ONNX model as a function from a list of arrays to a list of arrays."""
    session = Session(source, backend=backend, simplify=simplify)
    names = session.inputs

    def run(inputs: Sequence[Any]) -> list[Any]:
        if not isinstance(inputs, list | tuple):
            raise TypeError(f"expected a list of arrays for {names}, got {type(inputs).__name__}")
        if len(inputs) != len(names):
            raise ValueError(f"expected {len(names)} inputs {names}, got {len(inputs)}")
        return session.run(None, dict(zip(names, inputs, strict=True)))

    return run
