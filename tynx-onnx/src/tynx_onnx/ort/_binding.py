"""I/O binding: inputs and outputs that stay where they are between calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import tynx
from tynx_onnx._ir.interface import unknown_name
from tynx_onnx._ir.values import Value
from tynx_onnx.ort._values import OrtValue, device_named

if TYPE_CHECKING:
    from tynx_onnx.ort._session import InferenceSession


class IOBinding:
    """A bound input on the host is read at each run, so writes to its array show."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[str, OrtValue | tuple[str, int]] = {}
        """Where each goes: into a value, or to a device."""
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self.bind_ortvalue_input(name, OrtValue(np.asarray(arr_on_cpu)))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self.bind_ortvalue_input(name, OrtValue._at(buffer_ptr, device_type, element_type, shape))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        if name not in self._session._declared:
            raise RuntimeError(unknown_name("input", name, list(self._session._declared)))
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            device_named(device_type, device_id)
            self._outputs[name] = (device_type, device_id)
        elif element_type is None or shape is None:
            raise ValueError(f"output {name!r}: expected element_type and shape with buffer_ptr")
        else:
            self._outputs[name] = OrtValue._at(buffer_ptr, device_type, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue

    def synchronize_inputs(self) -> None:
        tynx.synchronize(self._session._device)

    def synchronize_outputs(self) -> None:
        tynx.synchronize(self._session._device)

    def get_outputs(self) -> list[OrtValue]:
        """In the order of binding."""
        return [
            target if isinstance(target, OrtValue) else self._results.get(name, OrtValue(None))
            for name, target in self._outputs.items()
        ]

    def copy_outputs_to_cpu(self) -> list[Any]:
        values = self.get_outputs()
        return [np.array(value) if value.is_tensor() else value._contents for value in values]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()

    def _deliver(self, results: Mapping[str, Value]) -> None:
        for name, target in self._outputs.items():
            if isinstance(target, tuple):
                device = device_named(*target)
                self._results[name] = OrtValue._of_result(results[name], target[0], device)
                continue
            result = OrtValue._of_result(results[name], "gpu", self._session._device)
            try:
                target.update_inplace(result)
            except RuntimeError as error:
                raise RuntimeError(f"output {name!r}: {error}") from None
