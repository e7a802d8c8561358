"""A model in memory: its protobuf, its graph and its tensors. Session and Model both start here."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Literal

from numpy.typing import NDArray

import tynx
from tynx.extend import uncollected
from tynx.extend.graph import outside_trace
from tynx_onnx._ir.graph import Stored
from tynx_onnx._ir.interface import Interface
from tynx_onnx._ir.package import ModelProto
from tynx_onnx._ir.protos import all_tensors, copy_of
from tynx_onnx._ir.values import Value
from tynx_onnx._operators._binding import registry
from tynx_onnx._reading.classical import expose_linear_weights, look_up_labels_last
from tynx_onnx._reading.importing import Importer
from tynx_onnx._reading.outputs import select_outputs
from tynx_onnx._reading.read import ModelFile, Source
from tynx_onnx._reading.ties import restore_ties
from tynx_onnx._reading.weights import in_place_of, read_weights
from tynx_onnx._runtime.batch import make_batch_dynamic
from tynx_onnx._runtime.interpreter import Weights
from tynx_onnx._runtime.runner import Planner
from tynx_onnx._runtime.sequence import make_sequence_dynamic
from tynx_onnx._runtime.support import require_supported


class Imported:
    """`held` gives the values that are in memory already, and the rest are read from `file`."""

    def __init__(
        self,
        file: ModelFile,
        device: str,
        *,
        whole: bool,
        held: Callable[[Stored], Value] = lambda entry: None,
    ) -> None:
        built = Importer(file, registry.has_lowering)
        self.proto, self.label, self.device, self.whole = file.proto, file.label, device, whole
        self.graph = built.graph.pruned()
        require_supported(self.graph, file.label)
        self.interface = Interface(file.proto, self.graph.inputs)
        # In order of use. A `whole` model also keeps what nothing uses, to save it again.
        names = dict.fromkeys([*self.graph.captures, *(built.stored if whole else ())])
        self.stored = {name: built.stored[name] for name in names}
        values = {name: held(entry) for name, entry in self.stored.items()}
        missing = [self.stored[name] for name, value in values.items() if value is None]
        with outside_trace():
            self.values = values | read_weights(file, missing, device)
        if whole:
            loaded = {id(entry.tensor) for entry in self.stored.values()}
            for tensor in all_tensors(file.proto):
                if id(tensor) not in loaded:
                    file.embed(tensor)

    def edited(self, change: Callable[[Imported], Mapping[str, Value] | None]) -> Imported:
        """A changed model with the same tensors. This one is untouched, even if `change` fails.

        `change` edits the `proto` of a copy, and returns the values of initializers that it added
        without a payload.
        """
        file = ModelFile.around(copy_of(self.proto), self.label)
        draft = Imported(file, self.device, whole=self.whole, held=lambda e: self.values[e.name])
        added = change(draft) or {}
        # By identity, since removing a subgraph can change the unique names in the others.
        kept = {id(e.attribute or e.tensor): draft.values[e.name] for e in draft.stored.values()}

        def held(entry: Stored) -> Value:
            return kept.get(id(entry.attribute or entry.tensor), added.get(entry.name))

        return Imported(file, self.device, whole=self.whole, held=held)

    @classmethod
    def restored(
        cls, proto: ModelProto, label: str, device: str, values: Mapping[str, Value]
    ) -> Imported:
        file = ModelFile.around(proto, label)
        return cls(file, device, whole=True, held=lambda entry: values[entry.name])


def import_model(
    source: Source,
    device: str,
    *,
    whole: bool,
    outputs: str | Iterable[str] | None,
    batch: Literal["dynamic"] | None,
    sequence: Literal["dynamic"] | None = None,
    given: Mapping[str, NDArray[Any]] | None = None,
) -> Imported:
    """An array in `given` takes the place of the stored tensor of its name, if there is one."""

    def held(entry: Stored) -> Value:
        if not given or entry.name not in given:
            return None
        with outside_trace():
            return in_place_of(entry, given[entry.name], device)

    for name, choice in (("batch", batch), ("sequence", sequence)):
        if choice not in (None, "dynamic"):
            raise ValueError(f'expected {name}="dynamic" or None, got {choice!r}')
    with uncollected(), ModelFile(source) as file:
        if outputs is not None:
            select_outputs(file.proto, outputs)
        if whole:
            restore_ties(file)
            expose_linear_weights(file.proto)
        else:
            look_up_labels_last(file.proto)
        imported = Imported(file, device, whole=bool(whole or batch or sequence), held=held)
    if batch:
        imported = imported.edited(partial(_lift, make_batch_dynamic))
    return imported.edited(partial(_lift, make_sequence_dynamic)) if sequence else imported


def _lift(make_dynamic: Callable[..., None], draft: Imported) -> None:
    planner = Planner(draft.graph, Weights(draft.values, draft.device))
    with outside_trace(), tynx.no_grad():
        make_dynamic(draft.proto, draft.graph, draft.interface.inputs, planner)
