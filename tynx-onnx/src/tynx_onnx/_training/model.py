"""An imported model as a module that trains."""

from __future__ import annotations

import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import takewhile
from operator import is_
from typing import Any, Literal, NamedTuple, Self

from numpy.typing import NDArray
from onnx import ModelProto

import tynx
from tynx import Tensor
from tynx.extend import as_device, copy_of, destination, state_lock, watch_writes
from tynx.extend.graph import is_tracing, outside_trace
from tynx.nn import Module, Parameter
from tynx_onnx._ir.graph import OnnxGraph
from tynx_onnx._ir.interface import ValueInfo, unknown_name
from tynx_onnx._ir.values import Known, Narrow, Value, as_array, as_tensor
from tynx_onnx._reading.outputs import add_outputs
from tynx_onnx._reading.read import Source
from tynx_onnx._runtime.half_precision import should_widen
from tynx_onnx._runtime.imported import Imported, import_model
from tynx_onnx._runtime.interpreter import Weights
from tynx_onnx._runtime.runner import Runner, plan
from tynx_onnx._training import former, layers, modes, saving
from tynx_onnx._training.adapters import ModelHost
from tynx_onnx._training.choice import choose
from tynx_onnx._training.encodings import Encoding, find_encodings
from tynx_onnx._training.flow import Flow
from tynx_onnx._training.heads import NewHead
from tynx_onnx._training.merged import parted, rejoined
from tynx_onnx._training.names import select, unquantised
from tynx_onnx._training.recompute import BlockPlanner, Recomputing
from tynx_onnx._training.report import TrainabilityReport, build_report
from tynx_onnx._training.roles import Role
from tynx_onnx._training.straight_through import as_floats, straight_through

_PICKLE_VERSION = 2


class _Binding(NamedTuple):
    """The runners that were built for one arrangement of the model's modules."""

    modules: list[Module]
    """Without the model itself, which would then outlive its last user."""
    revisions: list[object]
    tensors: dict[str, Tensor]
    weights: Weights
    runners: dict[bool, Runner]
    recomputing: dict[bool, Recomputing]


class Model(layers.Layer):
    """An ONNX model as an `nn.Module`, called like a `Session`. `tynx.load` makes one.

    It starts in eval mode. `train()` makes batch norm update its statistics, and switches on the
    file's Dropout nodes. Parameters keep the file's layout, and 16-bit ones are held as float32,
    as are quantised ones under `quantized="train"`.
    """

    def __init__(
        self,
        source: Source,
        trainable: str | Iterable[str] = "auto",
        *,
        backend: str | None = None,
        simplify: bool = True,
        outputs: str | Iterable[str] | None = None,
        batch: Literal["dynamic"] | None = None,
        quantized: Literal["freeze", "train"] = "freeze",
        initializer_names: Mapping[str, str] | None = None,
        sequence: Literal["dynamic"] | None = None,
        expose: str | Iterable[str] = (),
        recompute: bool = False,
    ) -> None:
        if quantized not in ("freeze", "train"):
            raise ValueError(f'expected quantized="freeze" or "train", got {quantized!r}')
        super().__init__()
        self.training = False
        self._device: str = as_device(backend)
        self._simplify = simplify
        self._roles: dict[str, Role] = {}
        self._names: dict[str, str] = {}
        self._binding: _Binding | None = None
        imported = import_model(
            source, self._device, whole=True, outputs=outputs, batch=batch, sequence=sequence
        )
        self._recomputes, own = recompute, len(imported.proto.graph.output)
        if expose:
            imported = imported.edited(lambda draft: add_outputs(draft.proto, expose))
        self._exposed = list(imported.interface.output_names[own:])
        imported, self._rejoined = rejoined(imported)
        imported, copies = parted(imported)
        self._trains_quantised = quantized == "train"
        self._encodings: dict[str, Encoding] = {}
        if self._trains_quantised:
            weights = Weights(imported.values, imported.device)
            read = partial(_constant, imported, weights)
            self._encodings = find_encodings(Flow(imported.graph), imported.stored, read)
        flow = self._flow(imported)
        roles, names = choose(imported, flow, trainable, self._encodings, initializer_names or {})
        self._adopt(imported, roles, names)
        self._newcomers = former.newcomers(roles, copies, flow)
        self._warn_of_frozen_weights(flow)

    def _graph(self, imported: Imported, *, runs: bool) -> OnnxGraph:
        if not self._trains_quantised:
            return imported.graph
        return straight_through(imported.graph, self._encodings, renames=runs)

    def _flow(self, imported: Imported) -> Flow:
        return Flow(self._graph(imported, runs=False))

    def _adopt(self, imported: Imported, roles: dict[str, Role], names: dict[str, str]) -> None:
        """Make parameters and buffers of the tensors that aren't yet, and drop those now gone."""
        for key in self._roles.keys() - roles.keys():
            if self._roles[key].kind != "constant":
                layers.remove(self, self._names[key])
        for key, role in roles.items():
            value = imported.values[key]
            if role.kind == "constant":
                continue
            with outside_trace():
                if key in self._encodings and not isinstance(value, Parameter):
                    value = Known(self._encodings[key].decoded(as_array(value)))
                tensor = as_tensor(value, imported.device)
                if role.kind == "parameter" and not isinstance(tensor, Parameter):
                    tensor = _master(tensor)
            imported.values[key] = tensor
            layers.place(self, names[key], tensor)
        self._imported, self._roles, self._names = imported, roles, names
        self._encodings = {
            key: encoding
            for key, encoding in self._encodings.items()
            if key in roles and roles[key].kind == "parameter"
        }
        self._revise()

    def _warn_of_frozen_weights(self, flow: Flow) -> None:
        report = self._report(flow)
        quantised = [entry for entry in report.constants if entry.reason.startswith("quantised")]
        problems = report.problems() if report.blocked else []
        if quantised:
            advice = ' (quantized="train" trains them)' * (not self._trains_quantised)
            problems = [f"they are quantised, like {quantised[0].name!r}{advice}"]
        if problems:
            warnings.warn(
                f"some weights of {self._imported.label} cannot be trained: {problems[0]}; "
                "see trainability_report()",
                stacklevel=_depth_in_tynx(),
            )

    # Running

    @property
    def inputs(self) -> list[str]:
        """The names of the inputs, in the order that a call takes them."""
        return list(self._imported.interface.input_names)

    @property
    def outputs(self) -> list[str]:
        return list(self._imported.interface.output_names)

    @property
    def backend(self) -> str:
        return self._bound().weights.device

    def get_inputs(self) -> list[ValueInfo]:
        return list(self._imported.interface.inputs)

    def get_outputs(self) -> list[ValueInfo]:
        return list(self._imported.interface.outputs)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Take tensors by position or name. Return the one output, or a dict of them by name."""
        binding, interface = self._bound(), self._imported.interface
        runner, device = self._runner(binding), binding.weights.device
        feed = interface.by_name(args, kwargs)
        if self._recomputes and tynx.is_grad_enabled():
            in_blocks = self._recomputing(binding, runner)
            return interface.as_tensors(in_blocks(interface.accept(feed, device)), device)
        # A call like an earlier one needs no checks, and takes its own snapshot of the weights.
        direct = runner.direct if len(feed) == len(interface.input_names) else None
        replayed = direct and direct.replay_tensors([*map(feed.get, interface.input_names)])
        if replayed:
            named = dict(zip(interface.output_names, replayed, strict=True))
            return replayed[0] if len(replayed) == 1 else named
        inputs = interface.accept(feed, device)
        if is_tracing():
            return interface.as_tensors(runner(inputs), device)

        # One captured call takes its own snapshot of the weights. With several, a training step in
        # another thread may fall between them, and then the call is made again with steps held off.
        has_stepped = watch_writes(x for x in binding.tensors.values() if isinstance(x, Parameter))
        results, segment = runner(inputs), runner.only_segment
        if segment is None or segment.has_run_eagerly:
            with state_lock:
                if has_stepped():
                    results = runner(inputs)
        return interface.as_tensors(results, device)

    def _bound(self) -> _Binding:
        binding = self._binding
        if (
            binding is None
            or not all(map(is_, binding.revisions, [m._revision for m in (self, *binding.modules)]))
            or binding.weights.device != self._device_of(binding.tensors)
        ):
            with outside_trace():
                binding = self._binding = self._bind()
        if is_tracing():
            for module in (self, *binding.modules):
                module._observe()
        return binding

    def _device_of(self, tensors: Mapping[str, Tensor]) -> str:
        return next((tensor.device for tensor in tensors.values()), self._device)

    def _bind(self) -> _Binding:
        """Look the tensors up by name, since the user may have assigned or moved them."""
        imported, modules, state = self._imported, list(self.modules()), self._state()
        revisions = [module._revision for module in modules]
        tensors = {}
        for key, role in self._roles.items():
            if role.kind != "constant":
                name, shape = self._names[key], self._encodings.get(key, imported.stored[key]).shape
                if name not in state or state[name].shape != shape:
                    found = list(state[name].shape) if name in state else "none"
                    raise ValueError(
                        f"the model's graph expects {name!r} of shape {list(shape)}, got {found}; "
                        "to change the number of classes, use replace_head"
                    )
                tensors[key] = state[name]
        imported.device = device = self._device_of(tensors)
        for key, value in imported.values.items():
            imported.values[key] = tensors[key] if key in tensors else _moved(value, device)
        computed: dict[str, Callable[[], Value]] = {
            key: partial(
                self._in_the_files_type, tensor, imported.stored[key].dtype, self._simplify
            )
            for key, tensor in tensors.items()
        }
        computed |= self._encoded(tensors)
        constants = {key: value for key, value in imported.values.items() if key not in computed}
        return _Binding(
            modules[1:], revisions, tensors, Weights(constants, device, computed), {}, {}
        )

    def _encoded(self, tensors: Mapping[str, Tensor]) -> dict[str, Callable[[], Value]]:
        """What the graph reads of the master weights among these tensors."""
        computed: dict[str, Callable[[], Value]] = {}
        for key, encoding in self._encodings.items():
            computed[key] = partial(encoding.in_file, tensors[key], self._imported.stored[key])
            computed[as_floats(key)] = partial(encoding.rounded, tensors[key])
            if encoding.scale_name:
                computed[encoding.scale_name] = partial(encoding.scale_for, tensors[key])
        return computed

    @staticmethod
    def _in_the_files_type(tensor: Tensor, dtype: str, simplify: bool) -> Value:
        # Where the graph computes in float32 anyway, small gradients need not pass through 16 bits.
        if simplify and tensor.dtype == "float32" and should_widen(dtype):
            return Narrow(tensor, dtype)
        return tensor.to(dtype=dtype)

    def _runner(self, binding: _Binding) -> Runner:
        training = self.training
        if training not in binding.runners:
            imported = self._imported
            buffers = {key for key, role in self._roles.items() if role.kind == "buffer"}
            graph = modes.in_mode(
                self._graph(imported, runs=True), training, buffers, imported.stored
            )
            runner = plan(graph, binding.weights, self._simplify, imported.interface.dynamic_axes)
            served = [training] if modes.has_modes(imported.graph) else [False, True]
            binding.runners.update(dict.fromkeys(served, runner))
        return binding.runners[training]

    def _recomputing(self, binding: _Binding, whole: Runner) -> Recomputing:
        if self.training not in binding.recomputing:
            axes = self._imported.interface.dynamic_axes
            planner = BlockPlanner(whole.graph, binding.weights, self._simplify, axes)
            binding.recomputing[self.training] = Recomputing(whole.graph, planner)
        return binding.recomputing[self.training]

    def to(
        self, *args: Any, device: str | None = None, dtype: Any = None, non_blocking: bool = False
    ) -> Self:
        """Move to another backend. A dtype changes how weights are held, not how the graph runs."""
        super().to(*args, device=device, dtype=dtype)
        self._device = destination(args, device, dtype)[0] or self._device
        return self

    # Choosing what trains

    @property
    def onnx_names(self) -> dict[str, str]:
        """For each parameter and buffer, its name in the file."""
        return {self._names[k]: k for k, role in self._roles.items() if role.kind != "constant"}

    def get_parameter(self, target: str) -> Parameter:
        """A parameter, by its name here or its name in the file."""
        return super().get_parameter(self._names.get(target, target))

    def freeze(self, *patterns: str | Iterable[str]) -> Self:
        """Stop training the parameters that these names, globs or layers select, or else all."""
        for parameter in self._select(patterns):
            parameter.requires_grad_(False)
            parameter.grad = None
        return self

    def unfreeze(self, *patterns: str | Iterable[str]) -> Self:
        """Train the parameters that these names, globs or layers select, or else all."""
        for parameter in self._select(patterns):
            parameter.requires_grad_(True)
        return self

    def _select(self, patterns: tuple[str | Iterable[str], ...]) -> list[Parameter]:
        parameters, in_file = dict(self.named_parameters()), self.onnx_names
        if not patterns:
            return list(parameters.values())
        by_key = {in_file.get(name, name): name for name in parameters}
        flat = [one for each in patterns for one in ([each] if isinstance(each, str) else each)]
        return [parameters[by_key[key]] for key in select(flat, by_key, "parameter")]

    def trainability_report(self) -> TrainabilityReport:
        """Each tensor's role and the reason, which outputs reach it, and what blocks a gradient."""
        return self._report(self._flow(self._imported))

    def _report(self, flow: Flow) -> TrainabilityReport:
        frozen = {
            key
            for key, tensor in self._bound().tensors.items()
            if self._roles[key].kind == "parameter" and not tensor.requires_grad
        }
        stored = dict(self._imported.stored)
        stored |= {key: replace(stored[key], shape=e.shape) for key, e in self._encodings.items()}
        return build_report(flow, self.outputs, stored, self._roles, self._names, frozen)

    def require_trainable(self, outputs: str | Iterable[str] | None = None) -> TrainabilityReport:
        """Raise `NotTrainableError` unless a loss on these outputs trains all that they depend on.

        By default, each unfrozen parameter must get a gradient from at least one output.
        """
        report = self.trainability_report()
        report.require_trainable(outputs)
        return report

    # Changing the graph

    def replace_head(self, num_classes: int, output: str | None = None) -> Self:
        """Give the last layer before `output` new random weights, for this many classes.

        `output` is the first by default. A detector gets a new class layer for each scale. Make the
        optimizer afterwards: the parameters are new.
        """
        if not isinstance(num_classes, int) or num_classes < 1:
            raise ValueError(f"expected a positive number of classes, got {num_classes!r}")
        if output is not None and output not in self.outputs:
            raise ValueError(unknown_name("output", output, self.outputs))
        weights, encodings = self._bound().weights, dict[str, Encoding]()
        new = NewHead(self._names, weights.computed, _constant, bool(self._encodings), encodings)
        with tynx.no_grad():
            imported = new.replaced(self._imported, num_classes, output)
        self._encodings |= encodings
        self._take(imported)
        return self

    def _edit(self, change: Callable[[Imported], Mapping[str, Value] | None]) -> None:
        """Edit the graph, as `Imported.edited` describes. An added `Parameter` becomes one here."""
        self._bound()
        with tynx.no_grad():
            self._take(self._imported.edited(change))

    def _take(self, imported: Imported) -> None:
        before = {id(value): key for key, value in self._imported.values.items()}
        roles, names = {}, {}
        for key, value in imported.values.items():
            old = before.get(id(value))
            added = Role("parameter" if isinstance(value, Parameter) else "constant", "newly added")
            roles[key] = added if old is None else self._roles[old]
            plain = unquantised(key) if key in self._encodings else key
            names[key] = self._names.get(key if old is None else old, plain)
        self._adopt(imported, roles, names)

    def __traced_tensors__(self) -> Mapping[str, Value]:
        return self._imported.values

    def _lora_host(self) -> ModelHost:
        return ModelHost(self)

    # Storing

    # `load_state_dict` and `load_checkpoint` look for these.
    _changed_roles = former.changed_roles
    _upgrade_state = former.upgrade_state

    def save(self, path: str | os.PathLike[str], *, external_data: bool | None = None) -> None:
        """Write the model's graph with its present weights, leaving any old file whole on failure.

        Weights go to a data file beside it when they are over 2 GB, or if `external_data` says so.
        """
        binding, imported = self._bound(), self._imported
        self._warn_of_other_dtypes(binding.tensors)
        with tynx.no_grad(), state_lock:
            now: dict[str, Any] = {key: copy_of(tensor) for key, tensor in binding.tensors.items()}
        with tynx.no_grad():
            encoded = self._encoded(now)
            now |= {key: encode() for key, encode in encoded.items() if key in imported.stored}
        saving.save(imported, imported.values | now, now, path, external_data, self._exposed)

    def _warn_of_other_dtypes(self, tensors: Mapping[str, Tensor]) -> None:
        for key, tensor in tensors.items():
            dtype = self._imported.stored[key].dtype
            if tensor.dtype not in (dtype, "float32"):
                warnings.warn(
                    f"the model holds weights as {tensor.dtype}, but save keeps the file's "
                    f'{dtype}, in which its graph computes; tynx.onnx.quantize(..., to="float16") '
                    "writes a 16-bit file",
                    stacklevel=_depth_in_tynx(),
                )
                return

    def __getstate__(self) -> dict[str, Any]:
        self._bound()
        imported = self._imported
        stored = (
            _PICKLE_VERSION,
            imported.proto.SerializeToString(),
            imported.label,
            imported.values,
        )
        return {**vars(self), "_binding": None, "_imported": stored}

    def __setstate__(self, state: dict[str, Any]) -> None:
        version, *stored = state["_imported"]
        if version not in range(1, _PICKLE_VERSION + 1):
            raise ValueError(
                f"expected a model pickled in format {_PICKLE_VERSION} at most, got {version}"
            )
        vars(self).update(_trains_quantised=False, _encodings={}, _newcomers={})
        vars(self).update(_recomputes=False, _exposed=[], _rejoined={})
        proto, label, values = stored
        imported = Imported.restored(ModelProto.FromString(proto), label, state["_device"], values)
        vars(self).update(state, _imported=imported)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [f"{self.inputs} -> {self.outputs}", super().extra_repr()]))


def _depth_in_tynx() -> int:
    """The `stacklevel` at which the caller's warning points to the user's own line."""
    modules = [
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1))
    ]
    return 1 + len(list(takewhile(lambda name: name.startswith("tynx"), modules)))


def _master(weight: Tensor) -> Parameter:
    """A step is often too small to change a 16-bit float."""
    return Parameter(weight.float() if weight.dtype.itemsize < 4 else weight)


def _moved(value: Value, device: str) -> Value:
    if isinstance(value, Narrow):
        return value if value.device == device else Narrow(value.values.to(device), value.dtype)
    return value.to(device) if isinstance(value, Tensor) else value


def _constant(imported: Imported, weights: Weights, name: str) -> NDArray[Any] | None:
    """The value of a tensor of the graph, if it depends on no input."""
    if name in weights:
        return as_array(weights[name])
    graph = imported.graph.pruned([name])
    if not all(captured in weights for captured in graph.captures):
        return None  # It belongs to a subgraph.
    if not set(graph.inputs).isdisjoint([name, *(n for node in graph.nodes for n in node.needs)]):
        return None
    return as_array(plan(graph, weights)([None] * len(graph.inputs))[0])
