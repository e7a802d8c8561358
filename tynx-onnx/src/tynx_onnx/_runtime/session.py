"""Inference."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from tynx import Tensor
from tynx.extend import require_precision, uncollected, using_threads
from tynx_onnx._ir.graph import OnnxGraph
from tynx_onnx._ir.interface import ValueInfo, as_owned_arrays, unknown_name
from tynx_onnx._ir.values import Value
from tynx_onnx._reading.read import Source
from tynx_onnx._runtime.endings import Ending, ending_of
from tynx_onnx._runtime.imported import import_model
from tynx_onnx._runtime.interpreter import Weights
from tynx_onnx._runtime.options import session_settings, with_adapters
from tynx_onnx._runtime.providers import choose_device, provider_name
from tynx_onnx._runtime.runner import Planner, Runner
from tynx_onnx._runtime.segment import Segment

_MAX_ROUTES = 16
_AS_THEY_ARE = nullcontext()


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


class _Route:
    """The part of a model that computes some outputs from some inputs."""

    __slots__ = ("ending", "inputs", "on_arrays", "on_host", "only_input", "runner")

    def __init__(self, runner: Runner) -> None:
        self.runner, self.inputs = runner, runner.graph.inputs
        self.only_input = self.inputs[0] if len(self.inputs) == 1 else None
        captured = [stage.needs for stage in runner.stages if isinstance(stage, Segment)]
        captured += [body.captures for node in runner.graph.nodes for body in node.subgraphs]
        self.on_host = set(self.inputs).difference(*captured, runner.graph.outputs)
        """The inputs that no capture takes."""
        self.ending: tuple[_Route, Ending] | None = None
        """For `run`: the route of all but the last look-ups, and those."""
        self.on_arrays: Callable[[list[Any]], list[Any] | None] | None = None
        """Replays what earlier runs compiled, for arrays that pass the checks which theirs did."""

    def replay_tensors(self, feed: Mapping[str, Any]) -> list[Tensor] | None:
        direct = self.runner.direct
        return direct.replay_tensors([*map(feed.get, self.inputs)]) if direct else None


class Session:
    """An ONNX model, ready to run. Any number of threads may use it at once.

    Call it with tensors, or use `run` with arrays, as with `onnxruntime.InferenceSession`.

    - `path_or_bytes`: a file, its contents, or an `onnx.ModelProto`.
    - `backend`: where it runs. `providers` chooses in ONNX Runtime's way instead: the first usable.
    - `simplify=False` runs the graph as it is written, without folding or fusing.
    - `precision="float16"` multiplies on a GPU's matrix units, and still sums in float32.
    - `outputs`: tensors of the graph to return in place of the file's outputs.
    - `batch="dynamic"` lifts a batch size that the file fixes at 1, and `sequence="dynamic"` a
      fixed size of the inputs' second axis.
    - `sess_options` gives added initializers and a thread count. Its other options, and
      `provider_options`, tune ONNX Runtime and have no effect here.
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
        sequence: Literal["dynamic"] | None = None,
    ) -> None:
        if isinstance(sess_options, str):
            raise TypeError(f"pass the backend by name, as in backend={sess_options!r}")
        self._device = choose_device(backend, providers)
        require_precision(self._device, precision)
        self._simplify, self._precision = simplify, precision
        settings = session_settings(sess_options)
        self._threads = settings.threads
        model = import_model(
            path_or_bytes,
            self._device,
            whole=False,
            outputs=outputs,
            batch=batch,
            sequence=sequence,
            given=settings.initializers,
        )
        self._graph, self._values, self._interface = model.graph, model.values, model.interface
        proto = self._proto = model.proto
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
        self._infos = {info.name: info for info in self._interface.inputs}
        self._infos |= self._interface.overridable
        self._routes: dict[Any, _Route] = {}
        with uncollected():
            self._whole = self._planned(self._graph)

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
        feed = self._interface.by_name(args, kwargs)
        route = self._route(None, feed)
        with self._own_threads():
            replayed = route.replay_tensors(feed)
            if replayed is None:
                return self._interface.as_tensors(self._computed(route, feed), self._device)
        names = self._interface.output_names
        return replayed[0] if len(replayed) == 1 else dict(zip(names, replayed, strict=True))

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        """Return these outputs, or all of them, as arrays that the caller owns."""
        if run_options is not None:
            input_feed = with_adapters(input_feed, run_options, self._interface)
        route = self._whole
        if output_names or type(input_feed) is not dict or len(input_feed) != len(route.inputs):
            route = self._route(output_names, input_feed)
        results = None
        if (replay := route.on_arrays) is not None:
            only = route.only_input
            arrays = (
                [*map(input_feed.get, route.inputs)] if only is None else [input_feed.get(only)]
            )
            if self._threads:
                with using_threads(self._device, self._threads):
                    results = replay(arrays)
            else:
                results = replay(arrays)
        if results is None:
            # A feed of the usual length may yet have other names.
            route = self._route(output_names, input_feed)
            if not self._threads:
                return self._computed_arrays(route, input_feed)
            with using_threads(self._device, self._threads):
                results = self._computed_arrays(route, input_feed)
        return results

    def _computed_arrays(self, route: _Route, feed: Mapping[str, Any]) -> list[Any]:
        if route.ending is None:
            return list(map(as_owned_arrays, self._computed(route, feed, route.on_host)))
        front, ending = route.ending
        results = ending(self._computed_arrays(front, feed))
        route.on_arrays = front.on_arrays and ending.after(front.on_arrays)
        return results

    def _run_values(self, names: Sequence[str] | None, feed: Mapping[str, Any]) -> list[Value]:
        """Check a feed of arrays or tensors, and compute these outputs on the backend."""
        route = self._route(names, feed)
        with self._own_threads():
            replayed = route.replay_tensors(feed)
            return self._computed(route, feed) if replayed is None else [*replayed]

    def _own_threads(self) -> AbstractContextManager[None]:
        return using_threads(self._device, self._threads) if self._threads else _AS_THEY_ARE

    def _computed(
        self, route: _Route, feed: Mapping[str, Any], on_host: Collection[str] = ()
    ) -> list[Value]:
        inputs, direct = [], route.runner.direct
        for name in route.inputs:
            info = self._infos[name]
            if name not in feed and not info._optional:
                self._refuse_missing(route.inputs, feed)
            accept = info._accept_on_host if name in on_host else info._accept
            inputs.append(accept(feed.get(name), self._device))
        results = route.runner(inputs)
        route.on_arrays = direct.array_function() if direct else None
        return results

    def _refuse_missing(self, names: Sequence[str], feed: Mapping[str, Any]) -> NoReturn:
        missing = [name for name in names if name not in feed and not self._infos[name]._optional]
        raise ValueError(f"missing the inputs {missing}: expected {names}, got {list(feed)}")

    def _route(self, names: Sequence[str] | None, feed: Mapping[str, Any]) -> _Route:
        if type(feed) is not dict and not isinstance(feed, Mapping):
            raise TypeError(f"expected a dict of inputs by name, got {type(feed).__name__}")
        if isinstance(names, str) and names:
            raise TypeError(f"expected a list of output names or None, got the string {names!r}")
        key = tuple(names or ()), tuple(feed)
        route = self._routes.get(key)
        if route is None:
            routes = self._routes if len(self._routes) < _MAX_ROUTES else {}
            route = self._new_route(list(names or self._graph.outputs), feed)
            self._routes = routes | {key: route}
        return route

    def _new_route(self, outputs: list[str], feed: Mapping[str, Any]) -> _Route:
        for name in outputs:
            if name not in self._graph.outputs:
                raise ValueError(unknown_name("output", name, self.outputs))
        for name in feed:
            if name not in self._infos:
                raise ValueError(unknown_name("input", name, self._input_names))
        graph = self._graph
        inputs = [*graph.inputs, *(name for name in self._interface.overridable if name in feed)]
        if not set(outputs).issuperset(graph.outputs):
            graph = graph.pruned(outputs)
            read = {*outputs, *(name for node in graph.nodes for name in node.needs)}
            inputs = [name for name in inputs if name in read or name in feed]
        for route in (self._whole, *self._routes.values()):
            if (route.inputs, route.runner.graph.outputs) == (inputs, outputs):
                return route
        return self._planned(OnnxGraph(graph.nodes, inputs, outputs))

    def _planned(self, graph: OnnxGraph) -> _Route:
        values = {name: self._values[name] for name in graph.captures}
        weights, axes = Weights(values, self._device), self._interface.dynamic_axes
        planner = Planner(graph, weights, self._simplify, axes, self._precision)
        route = _Route(Runner(graph, planner, for_caller=True))
        if ending := ending_of(graph, values, self._device):
            route.ending = self._planned(ending.front), ending
        return route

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
