"""The contract between tynx and a backend. `docs/primitives.md` specifies the operations.

A backend is a module named by an entry point in the `tynx` group. The entry point's name is the
backend's name, and the module implements one hook:

    @tynx.backend.hookimpl
    def tynx_backend(index: int | None) -> Backend: ...

`index` is the 1 of `"wgpu:1"`. The hook raises, with the problem and the remedy, when the device
cannot be used.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import pluggy
from numpy.typing import NDArray

from tynx._interpreter import Interpreter, check_wiring

__all__ = [
    "CONTRACT_VERSION",
    "Backend",
    "Buffer",
    "CompilingBackend",
    "Executable",
    "Graph",
    "Interpreter",
    "Node",
    "Settings",
    "Size",
    "Spec",
    "StepTiming",
    "check_wiring",
    "hookimpl",
]

CONTRACT_VERSION = 1

hookimpl = pluggy.HookimplMarker("tynx")

Buffer: TypeAlias = Any
"""A backend's own handle on an immutable array. Core never looks inside."""

Settings: TypeAlias = Mapping[str, Any]


class Size(int):
    """In a graph's shapes and settings, the entry of `Graph.sizes` at `position`."""

    position: int


class Spec(NamedTuple):
    """The shape and the dtype's name of a value."""

    shape: tuple[int, ...]
    dtype: str


class Node(NamedTuple):
    """One primitive in a graph. `inputs` and `outputs` index `Graph.values`."""

    primitive: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    settings: Settings
    label: str
    """Where the node came from, such as an ONNX node's name, for errors and profiles. May be ""."""


class Graph(NamedTuple):
    """A pure function at one set of sizes. Each value is defined once, before its first use."""

    values: Sequence[Spec]
    inputs: Sequence[int]
    nodes: Sequence[Node]
    outputs: Sequence[int]
    """May repeat a value, or name an input or a constant."""
    constants: Mapping[int, Buffer]
    stable: Collection[int]
    """The values among `inputs` that tend to be the same buffer in every run: worth prepacking."""
    precision: str = "float32"
    """With "float16", products and convolutions may round float32 operands to that dtype."""
    sizes: Sequence[int] = ()
    """The values of the graph's `Size`s. Only a backend that `binds_sizes` is given any."""


class Backend(Protocol):
    """What every backend provides. Any thread may call it.

    These methods are optional, and core looks for them by name:

    - `compile`: see `CompilingBackend`. Without it, core replays a graph through `run`.
    - `describe() -> Mapping[str, str]`: facts for `tynx info`, such as adapters or instruction set.
    - `precisions`: the values of `Graph.precision` that it offers. By default, only "float32".
    - `narrow_products`: for each 16-bit dtype that `autocast` may use, the primitives that it
      narrows. By default, all products in float16, if the backend holds it.
    - `binds_sizes`: if true, its executables have `resized`, and its graphs may hold `Size`s.
    - `get_num_threads() -> int` and `set_num_threads(count)`.
    - `set_own_threads(count) -> int`: overrules that count for the calling thread, or with 0 stops
      doing so, and returns what it replaced.
    """

    @property
    def contract_version(self) -> int:
        """The `CONTRACT_VERSION` that the backend was written for, as a literal."""

    @property
    def dtypes(self) -> Collection[str]:
        """The names of the dtypes that it holds. bool, int64, uint32 and float32 are required."""

    def from_numpy(self, array: NDArray[Any]) -> Buffer:
        """Copy in an aligned, C-contiguous, native-endian array. bfloat16 never crosses."""

    def to_numpy(self, buffer: Buffer) -> NDArray[Any]:
        """Read a buffer. An array that shares the buffer's memory must be read-only."""

    def accepts(self, primitive: str, inputs: Sequence[Spec], settings: Settings) -> bool:
        """Say whether to run this optional primitive whole. Answer False to unknown names."""

    def run(self, primitive: str, inputs: Sequence[Buffer], settings: Settings) -> Any:
        """Run one primitive. Return its buffer, or a sequence if it has several results."""

    def synchronize(self) -> None:
        """Wait for queued work, and raise any error that it met."""


class StepTiming(NamedTuple):
    """One fused step of a profiled run."""

    name: str
    label: str
    seconds: float
    flops: float


class Executable(Protocol):
    """A compiled graph. Several threads may run it at once.

    It may also have `profile(inputs)`, which runs the graph once and returns a tuple laid out as
    `StepTiming` for each step. And it may have `bind(last_inputs)`, whose result's `run(arrays)`
    takes the other inputs as arrays, checks their shape, dtype and layout, and returns new arrays.
    That result may also have `attempt(list)`, which gives None for anything but plain arrays that
    `run` takes.

    `resized(sizes)` gives the executable of the same graph with these as `Graph.sizes`, and leaves
    this one as it is. It gives None if the backend would refuse a node there, or would rather
    compile again.
    """

    def run(self, inputs: Sequence[Buffer], donated: Sequence[int], /) -> Sequence[Buffer]:
        """Compute the outputs.

        `donated` lists the positions of inputs that core holds no other reference to, and will
        replace with results. A backend may overwrite those whose memory no other buffer shares,
        provided that the run can no longer fail. Ignoring `donated` is always correct.
        """


class CompilingBackend(Backend, Protocol):
    """A backend that runs whole graphs itself."""

    def compile(self, graph: Graph) -> Executable:
        """Compile a graph of required primitives, and optional ones that `accepts` took."""
