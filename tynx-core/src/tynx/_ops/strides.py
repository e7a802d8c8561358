"""The strides that PyTorch would give a view. They decide only whether a result is an alias."""

from __future__ import annotations

from tynx._dim import hint
from tynx._engine.aliasing import lineage
from tynx._engine.tensor import Shape, Tensor
from tynx._primitives import movement

_Layout = list[tuple[int, int]]
"""The size and the stride of each axis."""


def _dense(shape: Shape) -> _Layout:
    layout, stride = [], 1
    for size in map(hint, reversed(shape)):
        layout.append((size, stride))
        stride *= size
    return layout[::-1]


def _reshaped(layout: _Layout, shape: Shape) -> _Layout | None:
    """The layout in a new shape, or None if no strides express it."""
    if any(size == 0 for size, _ in layout):
        return _dense(shape)
    old = [axis for axis in layout if axis[0] != 1]
    result, left, stride = [], 1, 1
    for size in map(hint, reversed(shape)):
        while left % size:
            if not old or (left != 1 and old[-1][1] != stride * left):
                return None
            stride = old[-1][1] if left == 1 else stride
            left *= old.pop()[0]
        result.append((size, stride))
        left, stride = left // size, stride * size
    return result[::-1]


def _layout(tensor: Tensor) -> _Layout | None:
    root, *views = lineage(tensor)
    layout: _Layout | None = _dense(root.shape)
    for view in views:
        link, sizes = view._view, [hint(size) for size in view.shape]
        if layout is None or link is None:
            return None
        if link.primitive is movement.reshape:
            layout = _reshaped(layout, view.shape)
        elif link.primitive is movement.permute:
            layout = [layout[axis] for axis in link.settings["axes"]]
        elif link.primitive is movement.slice_:
            steps = map(hint, link.settings["steps"])
            layout = [(n, old[1] * k) for n, old, k in zip(sizes, layout, steps, strict=True)]
        elif link.primitive is movement.expand:
            padded = [(1, 0)] * (len(sizes) - len(layout)) + layout
            layout = [old if old[0] == n else (n, 0) for n, old in zip(sizes, padded, strict=True)]
        elif link.primitive is movement.flip:
            return None
    return layout


def reshapes_in_place(tensor: Tensor, shape: Shape) -> bool:
    """Whether PyTorch's `reshape` would be a view."""
    layout = _layout(tensor)
    return (
        layout is not None
        and min(map(hint, shape), default=1) >= 0
        and (0 in map(hint, shape) or _reshaped(layout, shape) is not None)
    )


def is_contiguous(self: Tensor) -> bool:
    """Whether PyTorch would hold these elements in row-major order with no gaps."""
    layout = _layout(self)
    return layout is not None and (
        any(size == 0 for size, _ in layout)
        or all(a == b or a[0] == 1 for a, b in zip(layout, _dense(self.shape), strict=True))
    )
