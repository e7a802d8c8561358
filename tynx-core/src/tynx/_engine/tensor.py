"""The Tensor object and the records that it is made of. Its methods are in `tynx._methods`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

from tynx._engine.state import current

if TYPE_CHECKING:
    from tynx._devices import Device
    from tynx._dtypes import DType
    from tynx._engine.primitive import Primitive
    from tynx._engine.tape import Leaf, TapeNode
    from tynx._methods import TensorMethods as _Methods
    from tynx.backend import Buffer, Settings
else:
    # The methods are built on this class, so they are attached once they have been imported.
    _Methods = object

Shape: TypeAlias = tuple[int, ...]


class Cell:
    """The storage that aliases share. A write binds a new buffer and counts a version."""

    __slots__ = ("buffer", "version")

    buffer: Buffer
    version: int


class View:
    """How a tensor derives from its parent, and the version of the root that it last saw."""

    __slots__ = (
        "_above",
        "_parent",
        "displaces",
        "primitive",
        "root",
        "settings",
        "tracked",
        "version",
    )

    def __init__(
        self, parent: Tensor, primitive: Primitive | None, settings: Settings, tracked: bool
    ) -> None:
        self._parent, self._above = parent, parent._view
        self.displaces = False
        """Whether the parent is what this very tensor was, before a method such as `t_`."""
        self.primitive = primitive
        """None for a view of the whole parent."""
        self.settings = settings
        self.tracked = tracked
        """Whether gradients flow to the parent."""
        self.root: Cell = root_cell(parent)
        self.version = self.root.version

    @property
    def parent(self) -> Tensor:
        """The tensor that was viewed, as it was before any change of its shape in place."""
        parent = self._parent
        while (link := parent._view) is not self._above and link is not None and link.displaces:
            parent = link.parent
        return parent


class Tensor(_Methods):
    """An n-dimensional array on a backend, with PyTorch's interface.

    `Tensor(data)` copies numbers, nested lists or an array. Integer and bool arrays keep their
    dtype, and float64 narrows to float32 unless `dtype` asks for it.
    """

    __slots__ = ("__weakref__", "_cell", "_leaf", "_node", "_view", "device", "dtype", "shape")

    shape: Shape
    dtype: DType
    device: Device
    _cell: Cell
    """A view's own cell only caches what it derived from its root."""
    _view: View | None
    _node: TapeNode | None
    """Where the gradient goes. None unless the tensor requires one."""
    _leaf: Leaf | None
    """Holds `.grad`. It outlives `requires_grad`, as a frozen parameter's gradient does."""


def root_cell(tensor: Tensor) -> Cell:
    """The cell that a write to this tensor changes."""
    return tensor._cell if tensor._view is None else tensor._view.root


_allocate: Any = object.__new__


def wrap(
    buffer: Buffer, shape: Shape, dtype: DType, device: Device, node: TapeNode | None = None
) -> Tensor:
    """A tensor with a cell of its own."""
    cell = Cell()
    cell.buffer = buffer
    cell.version = 0
    tensor: Tensor = _allocate(Tensor)
    tensor._cell = cell
    tensor._node = node
    tensor._view = tensor._leaf = None
    tensor.shape = shape
    tensor.dtype = dtype
    tensor.device = device
    if current.trace is not None:
        current.trace.watch(tensor)
    return tensor


def become(target: Tensor, source: Tensor) -> None:
    """Initialise `target` to stand where the temporary `source` does."""
    for name in Tensor.__slots__:
        if name != "__weakref__":
            setattr(target, name, getattr(source, name))
    if current.trace is not None:
        current.trace.watch(target)


def local(tensor: Tensor) -> Tensor:
    """The tensor itself; in a trace, the stand-in through which the trace sees it."""
    trace = current.trace
    return tensor if trace is None else trace.local(tensor)
