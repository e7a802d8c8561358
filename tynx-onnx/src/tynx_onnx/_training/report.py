"""The trainability report."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tynx_onnx._ir.errors import NotTrainableError
from tynx_onnx._ir.graph import Stored
from tynx_onnx._ir.interface import unknown_name
from tynx_onnx._training.flow import Flow
from tynx_onnx._training.roles import Role

_NAMES_SHOWN = 4


@dataclass(frozen=True)
class TensorReport:
    """One tensor of the file."""

    name: str
    onnx_name: str
    shape: tuple[int, ...]
    dtype: str
    reason: str
    """Why it is a parameter, a buffer or a constant."""
    frozen: bool
    """Whether it is a layer's weight that will not train: frozen, left out, or quantised."""
    outputs: tuple[str, ...]
    """For a parameter, the outputs whose gradients reach it."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class BlockedGradient:
    """`output` depends on these parameters only through a node that passes no gradient."""

    output: str
    node: str
    op_type: str
    parameters: tuple[str, ...]

    def __str__(self) -> str:
        return (
            f"node {self.node!r} ({self.op_type}) blocks the gradient of {self.output!r} "
            f"to {_some(self.parameters)}"
        )


@dataclass(frozen=True, repr=False)
class TrainabilityReport:
    """What will train, what will not, and why. It prints as a table."""

    parameters: tuple[TensorReport, ...]
    buffers: tuple[TensorReport, ...]
    constants: tuple[TensorReport, ...]
    outputs: Mapping[str, tuple[str, ...]]
    """For each output, the parameters that its gradient reaches."""
    blocked: tuple[BlockedGradient, ...]

    @property
    def is_trainable(self) -> bool:
        return not self.problems()

    def problems(self, outputs: str | Iterable[str] | None = None) -> list[str]:
        """What stands in the way of a loss on each of `outputs`.

        By default the outputs count together, so a label beside the logits is no problem.
        """
        live = {entry.name for entry in self.parameters if not entry.frozen}
        if outputs is None:
            groups = [list(self.outputs)]
        else:
            groups = [[name] for name in ([outputs] if isinstance(outputs, str) else outputs)]
        found = []
        for group in groups:
            for name in group:
                if name not in self.outputs:
                    raise ValueError(unknown_name("output", name, list(self.outputs)))
            reached = live & {name for output in group for name in self.outputs[output]}
            found += [
                str(block)
                for block in self.blocked
                if block.output in group and live.intersection(block.parameters) - reached
            ]
            if not reached:
                found.append(f"the gradient of {_some(group)} reaches no parameter{self._why()}")
        return found

    def _why(self) -> str:
        if self.parameters:
            return ": all are frozen" if all(entry.frozen for entry in self.parameters) else ""
        for entry in self.constants:
            if entry.frozen:
                return f": {entry.name!r} is a constant ({entry.reason})"
        return ": the model has no weights"

    def require_trainable(self, outputs: str | Iterable[str] | None = None) -> None:
        if problems := self.problems(outputs):
            raise NotTrainableError("the model cannot be trained: " + "; ".join(problems))

    def to_dict(self) -> dict[str, Any]:
        """Plain data, fit for JSON."""
        return asdict(self)

    def __repr__(self) -> str:
        rows = [("tensor", "role", "shape", "dtype", "reaches", "reason")]
        for entry in self.parameters:
            every = len(entry.outputs) == len(self.outputs) > 1
            reaches = "all" if every else ", ".join(entry.outputs) or "nothing"
            rows.append(_row(entry, "frozen" if entry.frozen else "parameter", reaches))
        rows += [_row(entry, "buffer", "") for entry in self.buffers]
        # Shapes, axes and scalars run to thousands, so those of one kind share a row.
        minor = Counter(entry.reason for entry in self.constants if _is_minor(entry))
        rows += [
            _row(entry, "constant", "")
            for entry in self.constants
            if not _is_minor(entry) or minor[entry.reason] <= _NAMES_SHOWN
        ]
        rows += [
            (f"({count} tensors)", "constant", "", "", "", reason)
            for reason, count in minor.items()
            if count > _NAMES_SHOWN
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines.insert(1, "  ".join("-" * width for width in widths))

        frozen = sum(entry.size for entry in (*self.parameters, *self.constants) if entry.frozen)
        training = sum(entry.size for entry in self.parameters if not entry.frozen)
        lines += ["", f"{training:,} weights train, and {frozen:,} are frozen."]
        lines += [
            f"The gradient of {name!r} reaches {len(found)} of {len(self.parameters)} parameters."
            for name, found in self.outputs.items()
        ]
        return "\n".join([*lines, *(f"Blocked: {block}." for block in self.blocked)])


def _is_minor(entry: TensorReport) -> bool:
    return not entry.frozen and (entry.size <= 1 or "int" in entry.dtype)


def _row(entry: TensorReport, role: str, reaches: str) -> tuple[str, str, str, str, str, str]:
    name = entry.name if entry.name.isprintable() else repr(entry.name)
    return name, role, str(list(entry.shape)), entry.dtype, reaches, entry.reason


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more


def build_report(
    flow: Flow,
    output_names: Sequence[str],
    stored: Mapping[str, Stored],
    roles: Mapping[str, Role],
    names: Mapping[str, str],
    frozen: set[str],
) -> TrainabilityReport:
    by_gradient = flow.reach(lambda edge: edge.differentiable)
    by_value = flow.reach(lambda edge: True)
    parameters = [key for key, role in roles.items() if role.kind == "parameter"]

    def entries(kind: str) -> tuple[TensorReport, ...]:
        return tuple(
            TensorReport(
                names[key],
                key,
                stored[key].shape,
                stored[key].dtype,
                role.reason,
                key in frozen or role.held,
                tuple(
                    output
                    for bit, output in enumerate(output_names)
                    if kind == "parameter" and by_gradient[key] >> bit & 1
                ),
            )
            for key, role in roles.items()
            if role.kind == kind
        )

    blocked = []
    for bit, output in enumerate(output_names):
        cut_off = [key for key in parameters if (by_value[key] & ~by_gradient[key]) >> bit & 1]
        blockers = flow.blockers(flow.graph.outputs[bit]) if cut_off else {}
        for node in dict.fromkeys(blockers[key] for key in cut_off):
            behind = tuple(names[key] for key in cut_off if blockers[key] is node)
            blocked.append(BlockedGradient(output, node.label, node.op_type, behind))
    reached = {
        output: tuple(names[key] for key in parameters if by_gradient[key] >> bit & 1)
        for bit, output in enumerate(output_names)
    }
    return TrainabilityReport(
        entries("parameter"), entries("buffer"), entries("constant"), reached, tuple(blocked)
    )
