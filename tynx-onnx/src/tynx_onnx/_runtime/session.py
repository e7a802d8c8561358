"""Inference."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tynx.extend import require_precision
from tynx_onnx._ir.graph import OnnxGraph
from tynx_onnx._ir.interface import ValueInfo, as_owned_arrays, unknown_name
from tynx_onnx._ir.values import Value
from tynx_onnx._reading.read import Source
from tynx_onnx._runtime.imported import import_model
from tynx_onnx._runtime.interpreter import Weights
from tynx_onnx._runtime.providers import choose_device, provider_name
from tynx_onnx._runtime.runner import Runner, plan
from tynx_onnx._runtime.shortcut import Shortcut, declines, make_shortcut, signature_of

_MAX_SHORTCUTS = 16


@dataclass(frozen=True)
class ModelMetadata:
    """What a model says about itself, under ONNX Runtime's names."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class Session:
    """An ONNX model, ready to run. Any number of threads may use it at once.

    Call it with tensors, or use `run` with arrays, as with `onnxruntime.InferenceSession`.

    - `path_or_bytes`: a file, its contents, or an `onnx.ModelProto`.
    - `backend`: where it runs. `providers` chooses in ONNX Runtime's way instead: the first usable.
    - `simplify=False` runs the graph as it is written, without folding or fusing.
    - `precision="float16"` multiplies on a GPU's matrix units, and still sums in float32.
    - `outputs`: tensors of the graph to return in place of the file's outputs.
    - `batch="dynamic"` lifts a batch size that the file fixes at 1.
    - `sess_options` and `provider_options` tune ONNX Runtime, and have no effect here.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: object = None,
        providers: str | Sequence[Any] | None = None,
        provider_options: object = None,
        *,
        backend: str | None = None,
        simplify: bool = True,
        precision: str = "float32",
        outputs: str | Iterable[str] | None = None,
        batch: Literal["dynamic"] | None = None,
    ) -> None:
        if isinstance(sess_options, str):
            raise TypeError(f"pass the backend by name, as in backend={sess_options!r}")
        self._device = choose_device(backend, providers)
        require_precision(self._device, precision)
        self._simplify, self._precision = simplify, precision
        model = import_model(path_or_bytes, self._device, whole=False, outputs=outputs, batch=batch)
        self._graph, self._values, self._interface = model.graph, model.values, model.interface
        proto = model.proto
        self._metadata = ModelMetadata(
            proto.producer_name,
            proto.graph.name,
            proto.domain,
            proto.doc_string,
            proto.graph.doc_string,
            proto.model_version,
            {entry.key: entry.value for entry in proto.metadata_props},
        )
        self._input_names = self._interface.input_names
        self._output_positions = {name: i for i, name in enumerate(self._interface.output_names)}
        self._runners: dict[tuple[str, ...], Runner] = {}
        self._shortcuts: dict[Hashable, Shortcut] = {}
        self._latest: Shortcut = declines
        self._runner(())

    @property
    def inputs(self) -> list[str]:
        """The names of the inputs, in the order that a call takes them."""
        return list(self._input_names)

    @property
    def outputs(self) -> list[str]:
        return list(self._interface.output_names)

    @property
    def backend(self) -> str:
        return self._device

    def __repr__(self) -> str:
        return f"Session(inputs={self.inputs}, outputs={self.outputs}, backend='{self._device}')"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Take tensors by position or name. Return the one output, or a dict of them by name.

        Gradients flow to any input that requires them.
        """
        results = self._evaluate(self._interface.by_name(args, kwargs))
        return self._interface.as_tensors(results, self._device)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        """Return these outputs, or all of them, as arrays that the caller owns."""
        positions = self._positions(output_names) if output_names else None
        results = self._latest(input_feed)
        if results is None:
            results = self._run_checked(input_feed)
        return results if positions is None else [results[position] for position in positions]

    def _positions(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str):
            raise TypeError(f"expected a list of output names or None, got the string {names!r}")
        try:
            return [self._output_positions[name] for name in names]
        except KeyError as error:
            raise ValueError(unknown_name("output", error.args[0], self.outputs)) from None

    def _run_checked(self, feed: Mapping[str, Any]) -> list[Any]:
        if not isinstance(feed, Mapping):
            raise TypeError(f"expected a dict of inputs by name, got {type(feed).__name__}")
        shortcut = None
        key = signature_of(feed, self._input_names)
        if key is not None:
            shortcut = self._shortcuts.get(key) or self._add_shortcut(key, feed)
        if shortcut is not None and (results := shortcut(feed)) is not None:
            self._latest = shortcut
            return results
        return [as_owned_arrays(value) for value in self._evaluate(feed)]

    def _add_shortcut(self, key: Hashable, feed: Mapping[str, Any]) -> Shortcut | None:
        runner = self._runner(())
        if runner.only_segment is None or runner.only_segment.reads:
            return None
        shortcut = make_shortcut(runner, feed, self._interface.accept(feed, self._device))
        if len(self._shortcuts) >= _MAX_SHORTCUTS:
            self._shortcuts = {}
        self._shortcuts[key] = shortcut
        return shortcut

    def _evaluate(self, feed: Mapping[str, Any]) -> list[Value]:
        overridden = tuple(name for name in self._interface.overridable if name in feed)
        return self._runner(overridden)(self._interface.accept(feed, self._device, overridden))

    def _runner(self, overridden: tuple[str, ...]) -> Runner:
        """The runner in which these initializers are inputs."""
        if overridden not in self._runners:
            graph = self._graph
            if overridden:
                graph = OnnxGraph(graph.nodes, [*graph.inputs, *overridden], graph.outputs)
            values = {name: self._values[name] for name in graph.captures}
            weights, axes = Weights(values, self._device), self._interface.dynamic_axes
            self._runners[overridden] = plan(graph, weights, self._simplify, axes, self._precision)
        return self._runners[overridden]

    def get_inputs(self) -> list[ValueInfo]:
        return list(self._interface.inputs)

    def get_outputs(self) -> list[ValueInfo]:
        return list(self._interface.outputs)

    def get_overridable_initializers(self) -> list[ValueInfo]:
        """The inputs that have a default in the file, and so need not be fed."""
        return list(self._interface.overridable.values())

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_providers(self) -> list[str]:
        return [provider_name(self._device)]
