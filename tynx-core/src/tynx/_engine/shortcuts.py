"""Going from a call straight to its kernel: on small tensors, the way there is most of the cost.

These wrap a function whose choice of primitives depends only on shapes, dtypes and plain arguments.
The first call of each kind is watched. If it came to one primitive, or to views alone, later calls
run its plan, and make the tensor, view and tape node that `apply` and `aliasing.view` would.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from tynx._engine.dispatch import Watcher
from tynx._engine.plans import Plan, is_plain, remember
from tynx._engine.state import current
from tynx._engine.tape import recorded
from tynx._engine.tensor import Cell, Tensor, View

_Function = TypeVar("_Function", bound=Callable[..., Any])
_allocate: Any = object.__new__


def _watched(call: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, Watcher]:
    watcher = current.autocast = Watcher()
    try:
        return call(*args, **kwargs), watcher
    finally:
        current.autocast = None


def _is_whole(plan: Plan) -> bool:
    """Whether a plan is one kernel with one result, with or without a gradient."""
    primitive = plan.primitive
    by_rule = primitive.decomposition is None or primitive.differentiable is None
    return by_rule and primitive.results == 1 and plan.is_accepted()


def _route(x: Tensor, result: Any, watcher: Watcher) -> Any:
    """The first plan, whether it is a view, and the routes of later views; or False."""
    plans = [plan for plan, _ in watcher.steps]
    if not (plans and isinstance(result, Tensor) and all(map(_is_whole, plans))):
        return False
    if result._view is None:
        ((plan, operands), *others) = watcher.steps
        return not others and len(operands) == 1 and operands[0] is x and (plan, False, ())
    for plan in reversed(plans):
        if result._view is None or result._view.primitive is not plan.primitive:
            return False
        result = result._view.parent
    return result is x and (plans[0], True, [(plan, True, ()) for plan in plans[1:]])


def _follow(route: Any, x: Tensor) -> Tensor:
    plan, is_view, later = route
    tensor: Tensor = _allocate(Tensor)
    source = x._cell
    if is_view:
        # The version is read first, so that another thread's write leaves the view stale.
        link = tensor._view = _allocate(View)
        above = link._above = x._view
        root = link.root = source if above is None else above.root
        link.version = root.version if above is None else above.version
        link._parent = x
        link.primitive = plan.primitive
        link.settings = plan.settings
        link.tracked = current.grad_enabled
        link.displaces = False
    else:
        tensor._view = None
    buffer = source.buffer
    cell = tensor._cell = Cell()
    output = cell.buffer = plan.run(plan.name, (buffer,), plan.settings)
    cell.version = 0
    tensor._node = tensor._leaf = None
    tensor.shape = plan.shape
    tensor.dtype = plan.dtype
    tensor.device = x.device
    if x._node is not None and plan.records and current.grad_enabled:
        saved = [buffer if plan.keeps[0] else None, output if plan.primitive.keeps_output else None]
        tensor._node = recorded(plan, plan.settings, (x._node,), saved)
    if later:
        for route in later:
            tensor = _follow(route, tensor)
    return tensor


def _learn(routes: dict[Any, Any], key: Any, call: Any, args: Any, kwargs: Any) -> Any:
    result, watcher = _watched(call, *args, **kwargs)
    if is_plain(key[1:]):
        remember(routes, key, _route(args[0], result, watcher))
    return result


def shortcut(general: _Function) -> _Function:
    """For a function of one tensor, and of plain arguments after it."""
    routes: dict[Any, Any] = {}

    @functools.wraps(general)
    def function(*args: Any, **kwargs: Any) -> Any:
        if current.trace is not None or current.autocast is not None:
            return general(*args, **kwargs)
        try:
            x = args[0]
            link = x._view
            key: Any = x.device._run, x.shape, x.dtype, args[1:]
            if kwargs:
                key += tuple(kwargs.items())
            route = link is None or link.version == link.root.version
            route = route and routes.get(key)
        except (AttributeError, IndexError, TypeError):  # No tensor, or an argument without a hash.
            route = False
        if route:
            return _follow(route, x)
        if route is None:
            return _learn(routes, key, general, args, kwargs)
        return general(*args, **kwargs)

    return cast(_Function, function)


def unary_shortcut(general: _Function) -> _Function:
    """`shortcut` for a function of one tensor alone, which saves packing its arguments."""
    routes: dict[Any, Any] = {}

    @functools.wraps(general)
    def function(input: Any) -> Any:
        if (
            current.trace is not None
            or current.autocast is not None
            or not isinstance(input, Tensor)
            or ((link := input._view) is not None and link.version != link.root.version)
        ):
            return general(input)
        route = routes.get(key := (input.device._run, input.shape, input.dtype))
        if route:
            return _follow(route, input)
        return _learn(routes, key, general, (input,), {}) if route is None else general(input)

    return cast(_Function, function)


def _hashable(item: Any) -> Any:
    """An index as a key. Its type counts, since `x[True]` is not `x[1]`."""
    if type(item) is slice:
        return item.start, item.stop, item.step
    if type(item) is int or item is None or item is Ellipsis:
        return item
    raise TypeError


def subscript_shortcut(general: _Function) -> _Function:
    """For `x[key]`, where the key holds only integers, slices, None and an ellipsis."""
    routes: dict[Any, Any] = {}

    @functools.wraps(general)
    def method(x: Tensor, index: Any) -> Any:
        link = x._view
        if (
            current.trace is not None
            or current.autocast is not None
            or (link is not None and link.version != link.root.version)
        ):
            return general(x, index)
        key: Any
        try:
            if type(index) is slice:
                key = x.device._run, x.shape, x.dtype, (index.start, index.stop, index.step)
            elif type(index) is tuple:
                key = x.device._run, x.shape, x.dtype, *map(_hashable, index)
            else:
                key = x.device._run, x.shape, x.dtype, _hashable(index)
            route = routes.get(key)
        except TypeError:
            route = False
        if route:
            return _follow(route, x)
        return _learn(routes, key, general, (x, index), {}) if route is None else general(x, index)

    return cast(_Function, method)


def _pair_route(a: Tensor, b: Any, result: Any, watcher: Watcher) -> Any:
    """The plan, and whether it takes the operands in reverse; or False if there is no such."""
    if len(watcher.steps) != 1 or not isinstance(result, Tensor) or result._view is not None:
        return False
    ((plan, operands),) = watcher.steps
    given = list(map(id, operands))
    if not isinstance(b, Tensor):
        b = a.device._scalars.get((a.dtype, b or repr(b)))
        if a is b:
            return None
    if a is b:  # This call cannot show the order, so it serves only calls like it.
        return given == [id(a)] * 2 and _is_whole(plan) and (plan, False)
    in_order, in_reverse = given == [id(a), id(b)], given == [id(b), id(a)]
    return (in_order or in_reverse) and _is_whole(plan) and (plan, in_reverse)


def pair_shortcut(general: _Function) -> _Function:
    """For a function of two tensors, or of a tensor and a number whose value changes nothing."""
    routes: dict[Any, Any] = {}

    def learn(key: Any, a: Tensor, b: Any) -> Any:
        result, watcher = _watched(general, a, b)
        if is_plain(key[1:3]):
            remember(routes, key, _pair_route(a, b, result, watcher))
        return result

    @functools.wraps(general)
    def function(input: Any, other: Any) -> Any:
        if (
            current.trace is not None
            or current.autocast is not None
            or not isinstance(input, Tensor)
        ):
            return general(input, other)
        a, kind, device, dtype = input, type(other), input.device, input.dtype
        key: Any
        if kind is float or kind is int:
            b = device._scalars.get((dtype, other or repr(other)))
            key = device._run, a.shape, dtype, kind
            if b is None:
                return general(input, other)
        elif isinstance(other, Tensor) and other.dtype is dtype and other.device is device:
            b = other
            key = device._run, a.shape, b is a or b.shape, dtype
        else:
            return general(input, other)
        if ((link := a._view) is not None and link.version != link.root.version) or (
            (link := b._view) is not None and link.version != link.root.version
        ):
            return general(input, other)
        route = routes.get(key)
        if not route:
            return learn(key, input, other) if route is None else general(input, other)
        plan, in_reverse = route
        if in_reverse:
            a, b = b, a
        first, second = buffers = a._cell.buffer, b._cell.buffer
        tensor: Tensor = _allocate(Tensor)
        cell = tensor._cell = Cell()
        output = cell.buffer = plan.run(plan.name, buffers, plan.settings)
        cell.version = 0
        tensor._node = tensor._view = tensor._leaf = None
        tensor.shape = plan.shape
        tensor.dtype = plan.dtype
        tensor.device = device
        left, right = a._node, b._node
        if (left is not None or right is not None) and plan.records and current.grad_enabled:
            primitive, keeps = plan.primitive, plan.keeps
            is_product = primitive.keeps_other_factor
            saved = [
                first if keeps[0] or (is_product and right is not None) else None,
                second if keeps[1] or (is_product and left is not None) else None,
                output if primitive.keeps_output else None,
            ]
            tensor._node = recorded(plan, plan.settings, (left, right), saved)
        return tensor

    return cast(_Function, function)
