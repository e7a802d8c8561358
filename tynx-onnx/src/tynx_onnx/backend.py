"""tynx as a standard `onnx.backend`: `prepare`, `run_model`, `run_node` and `supports_device`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper
from onnx.backend import base

from tynx.extend import as_device, backend_for
from tynx_onnx._ir import schemas
from tynx_onnx._operators._binding import registry
from tynx_onnx._reading.importing import Importer
from tynx_onnx._reading.read import ModelFile
from tynx_onnx._runtime.session import Session
from tynx_onnx._runtime.support import unsupported

__all__ = [
    "Backend",
    "BackendRep",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]


class BackendRep(base.BackendRep):
    """A prepared model."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._outputs = base.namedtupledict("Outputs", session.outputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Take a list, a dict or one array. The result can be indexed by position or by name."""
        if not isinstance(inputs, Mapping):
            inputs = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            names = self.session.inputs
            if len(inputs) != len(names):
                raise ValueError(f"expected {len(names)} inputs {names}, got {len(inputs)}")
            inputs = dict(zip(names, inputs, strict=True))
        return self._outputs(*self.session.run(None, inputs))


class Backend(base.Backend):
    """A device is "CPU", "CUDA" or "GPU" (both mean wgpu), or the name of a tynx backend."""

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Of `Session`'s options, this takes `backend` and `simplify`."""
        backend = kwargs.get("backend") or _backend_name(device)
        return BackendRep(Session(model, backend=backend, simplify=kwargs.get("simplify", True)))

    @classmethod
    def run_model(
        cls, model: ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node, in the opset `opset_version` or else the newest."""
        names = [name for name in node.input if name]
        feed = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        graph = helper.make_graph(
            [node],
            node.op_type,
            [ValueInfoProto(name=name) for name in dict.fromkeys(names)],
            [ValueInfoProto(name=name) for name in node.output if name],
        )
        version = kwargs.get("opset_version", 1 if node.domain else schemas.NEWEST_OPSET)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, version)])
        return cls.run_model(model, feed, device, **kwargs)

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        with ModelFile(model) as file:
            return cls.supports_device(device) and not unsupported(
                Importer(file, registry.has_lowering).graph.pruned()
            )

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            as_device(_backend_name(device))
        except (RuntimeError, ValueError):
            return False
        return True


def _backend_name(device: str) -> str:
    kind, colon, index = device.partition(":")
    if kind in ("CUDA", "GPU"):
        return backend_for("gpu") + colon + index
    return "cpu" if kind == "CPU" else device


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
