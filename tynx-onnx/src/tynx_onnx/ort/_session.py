"""`InferenceSession`: a `Session` with ONNX Runtime's leniency and its exceptions."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tynx_onnx._ir.interface import unknown_name
from tynx_onnx._reading.read import Source
from tynx_onnx._runtime.options import with_adapters
from tynx_onnx._runtime.providers import CPU_PROVIDER, provider_name
from tynx_onnx._runtime.session import ModelMetadata, Session
from tynx_onnx.ort._binding import IOBinding
from tynx_onnx.ort._enums import GraphOptimizationLevel
from tynx_onnx.ort._errors import Fail, InvalidArgument, load_failure
from tynx_onnx.ort._interface import NodeArg, fixed_sizes, inferred_outputs
from tynx_onnx.ort._options import RunOptions, SessionOptions
from tynx_onnx.ort._profile import Trace
from tynx_onnx.ort._providers import first_usable
from tynx_onnx.ort._sources import resolved
from tynx_onnx.ort._values import OrtValue


class InferenceSession:
    """ONNX Runtime's class of this name. Its other keyword arguments tune its optimiser."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"expected a path or bytes, got {type(path_or_bytes).__name__}")
        if not isinstance(sess_options, SessionOptions | None):
            got = f"{type(sess_options).__module__}.{type(sess_options).__name__}"
            raise TypeError(f"expected a tynx.ort.SessionOptions, got a {got}")
        # Libraries read these three.
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._sess_options = options = sess_options or SessionOptions()
        self._trace = Trace(options.profile_file_prefix) if options.enable_profiling else None
        self._outputs: list[NodeArg] | None = None
        self._device: Any = None
        self.set_providers(providers or options._providers, provider_options)

    def set_providers(
        self,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[str, Any]] | None = None,
    ) -> None:
        """Load the model again, if they mean another backend."""
        device, own = first_usable(providers, provider_options)
        if device != self._device:
            try:
                self._load(self._model_path or self._model_bytes or b"", device)
            except Exception as error:
                raise load_failure(error) from error
        self._provider_options = {provider_name(device): {k: str(v) for k, v in own.items()}}
        self._provider_options.setdefault(CPU_PROVIDER, {})
        self._providers = list(self._provider_options)

    def _load(self, source: Source, device: str) -> None:
        options = self._sess_options
        simplify = options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL
        session = Session(resolved(source, options), options, backend=device, simplify=simplify)
        interface = session._interface
        self._declared = {info.name: info for info in interface.inputs} | interface.overridable
        self._sizes = fixed_sizes(session._proto, options)
        for name, info in self._declared.items():
            # ONNX Runtime cannot tell a scalar from an input of unknown rank.
            info._has_shape &= bool(info.shape)
            for axis, size in self._sizes.get(name, {}).items():
                info.shape[axis] = size
        self._session, self._device = session, device

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Return these outputs, or all of them. Only what they need is computed."""
        if OrtValue in map(type, input_feed.values()):
            input_feed = self._unwrapped(input_feed)
        return self._call(self._session.run, output_names, input_feed, run_options)

    def _call(
        self,
        run: Callable[..., list[Any]],
        names: Sequence[str] | None,
        feed: Mapping[str, Any],
        options: RunOptions | None,
    ) -> list[Any]:
        try:
            if options is not None:
                feed = with_adapters(feed, options, self._session._interface)
            if self._trace is None:
                return run(names, feed)
            return list(self._trace.timed("model_run", run, names, feed))
        except Exception as error:
            raise self._failure(error, names, feed) from error

    def _failure(
        self, error: Exception, names: Sequence[str] | None, feed: Mapping[str, Any]
    ) -> Exception:
        """What ONNX Runtime raises for this cause."""
        outputs = self._session.outputs
        missing = [info.name for info in self._session.get_inputs() if info.name not in feed]
        if missing and not all(self._declared[name]._optional for name in missing):
            return ValueError(
                f"Required inputs ({missing}) are missing from input feed ({list(feed)})."
            )
        for name in names or ():
            if name not in outputs:
                return InvalidArgument._of(unknown_name("output", name, outputs))
        for name, given in feed.items():
            if name not in self._declared:
                return InvalidArgument._of(unknown_name("input", name, list(self._declared)))
            try:
                self._declared[name]._accept(given, self._device)
            except (TypeError, ValueError, RuntimeError) as problem:
                return InvalidArgument._of(problem)
        return (InvalidArgument if isinstance(error, IndexError) else Fail)._of(error)

    def _unwrapped(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: given._for_device(self._device) if isinstance(given, OrtValue) else given
            for name, given in feed.items()
        }

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run in another thread, then call `callback(results, user_data, error)` there."""
        feed = dict(input_feed)

        def work() -> None:
            try:
                results, problem = self.run(output_names, feed, run_options), ""
            except Exception as error:
                results, problem = [], str(error)
            callback(results, user_data, problem)

        threading.Thread(target=work, name="tynx.ort.run_async").start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return [OrtValue(r) for r in self.run(output_names, input_dict_ort_values, run_options)]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        names, feed = list(iobinding._outputs), self._unwrapped(iobinding._inputs)
        if not names:
            raise RuntimeError("expected at least one bound output, got none")
        try:
            results = self._call(self._session._run_values, names, feed, run_options)
        except Exception as error:
            raise RuntimeError(f"Error in execution: {error}") from error
        iobinding._deliver(dict(zip(names, results, strict=True)))

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg(info) for info in self._session.get_inputs()]

    def get_outputs(self) -> list[NodeArg]:
        if self._outputs is None:
            self._outputs = inferred_outputs(self._session._proto, self._sizes)
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [NodeArg(info) for info in self._session.get_overridable_initializers()]

    def get_modelmeta(self) -> ModelMetadata:
        return self._session.get_modelmeta()

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def disable_fallback(self) -> None:
        """A run never falls back to another provider."""

    def enable_fallback(self) -> None:
        """Has no effect: a run that fails raises."""

    def get_profiling_start_time_ns(self) -> int:
        return self._trace.start_ns if self._trace else 0

    def end_profiling(self) -> str:
        """Write the trace of the runs so far, and return its path."""
        trace, self._trace = self._trace, None
        return trace.write() if trace else ""
