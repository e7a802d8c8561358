"""The base class of models and layers."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Self

from tynx import _dtypes
from tynx._engine.aliasing import assign
from tynx._engine.state import committing, current, no_grad, state_lock
from tynx._engine.tensor import Tensor
from tynx._engine.tracing import graph_break, guard, set_attribute
from tynx._ops.conversion import destination, refuse_cuda
from tynx._ops.history import RemovableHandle
from tynx.nn._backward_hooks import call_with_backward_hooks
from tynx.nn.parameter import Buffer, Parameter

__all__ = ["Module"]

_REGISTRIES = ("_parameters", "_buffers", "_modules")


class IncompatibleKeys(NamedTuple):
    """What `load_state_dict` could not match."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """Holds parameters, buffers and other modules, and computes with `forward`.

    A captured graph is guarded by `_revision`, which changes with the module's structure, and by
    `training`. Code that reads a registry calls `_observe`, and code that changes one `_revise`.
    """

    _parameters: dict[str, Parameter | None]
    _buffers: dict[str, Tensor | None]
    _modules: dict[str, Module | None]
    _transient_buffers: set[str]
    _forward_pre_hooks: list[Callable[..., Any]]
    _forward_hooks: list[Callable[..., Any]]
    _backward_hooks: list[Callable[..., Any]]
    _computed: Mapping[str, Any] = MappingProxyType({})
    """Attributes, such as a normalised weight, that go through a rule's `read` and `write`."""
    _training: bool
    _revision: object
    forward: Callable[..., Any]

    def __init__(self) -> None:
        vars(self).update({name: {} for name in _REGISTRIES})
        vars(self).update(_transient_buffers=set(), _forward_pre_hooks=[], _forward_hooks=[])
        vars(self).update(_backward_hooks=[], _training=True, _revision=object())

    def _observe(self) -> None:
        if current.trace is not None:
            guard(self, "_revision")

    def _revise(self) -> None:
        if "_revision" not in vars(self):
            raise AttributeError(f"{type(self).__name__} must call super().__init__() first")
        vars(self)["_revision"] = object()

    # Calling

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current.trace is not None:
            self._observe()
        if not (self._forward_pre_hooks or self._forward_hooks or self._backward_hooks):
            return self.forward(*args, **kwargs)
        for hook in self._forward_pre_hooks.copy():
            if (changed := hook(self, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        if self._backward_hooks and current.grad_enabled:
            output = call_with_backward_hooks(self, self._backward_hooks.copy(), args, kwargs)
        else:
            output = self.forward(*args, **kwargs)
        for hook in self._forward_hooks.copy():
            if (changed := hook(self, args, output)) is not None:
                output = changed
        return output

    def _add_hook(self, hooks: list[Any], hook: Callable[..., Any], first: bool) -> RemovableHandle:
        graph_break("adding a hook to a module")
        hooks.insert(0 if first else len(hooks), hook)
        self._revise()
        pending = [hook]

        def remove() -> None:
            if pending:
                hooks.remove(pending.pop())
                self._revise()

        return RemovableHandle(remove)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args)` before `forward`. It may return other arguments."""
        return self._add_hook(self._forward_pre_hooks, hook, prepend)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args, output)` after `forward`. It may return another output."""
        return self._add_hook(self._forward_hooks, hook, prepend)

    def register_full_backward_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, grad_input, grad_output)` in backward. It may replace `grad_input`."""
        return self._add_hook(self._backward_hooks, hook, prepend)

    # Members

    def __getattr__(self, name: str) -> Any:
        own = self.__dict__
        if "_modules" in own:
            if current.trace is not None:
                self._observe()
            for registry in _REGISTRIES:
                if name in own[registry]:
                    return own[registry][name]
            if name in self._computed:
                return self._computed[name].read(self)
        if name == "_forward_pre_hooks":
            raise AttributeError(f"{type(self).__name__} must call super().__init__() first")
        if name == "forward":
            raise NotImplementedError(f"{type(self).__name__} has no forward method")
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _compute(self, name: str, rule: Any) -> None:
        """Have an attribute computed by a rule, or with None no longer."""
        others = {key: value for key, value in self._computed.items() if key != name}
        self._computed = others if rule is None else others | {name: rule}
        self._revise()

    def _registry_of(self, name: str) -> str | None:
        return next((each for each in _REGISTRIES if name in vars(self).get(each, ())), None)

    def _register(self, registry: str, name: str, value: Any, kind: type) -> None:
        if value is not None and not isinstance(value, kind):
            got = type(value).__name__
            raise TypeError(
                f"cannot assign {name!r}: expected a {kind.__name__} or None, got {got}"
            )
        before = self._registry_of(name)
        if before == registry and vars(self)[registry][name] is value:
            return
        if before is not None and current.trace is not None:
            # A replay would go on using what this call replaces.
            graph_break(f"replacing {type(self).__name__}.{name}; write to it in place instead")
        self._revise()
        vars(self).pop(name, None)
        if before not in (None, registry):
            del vars(self)[before][name]
        vars(self)[registry][name] = value

    def __setattr__(self, name: str, value: Any) -> None:
        registry = self._registry_of(name)
        if name in self._computed:
            self._computed[name].write(self, value)
        elif isinstance(value, Parameter) or registry == "_parameters":
            self._register("_parameters", name, value, Parameter)
        elif isinstance(value, Module) or registry == "_modules":
            self._register("_modules", name, value, Module)
        elif isinstance(value, Buffer) and registry is None:
            vars(self).pop(name, None)
            self.register_buffer(name, value, value.persistent)
        elif registry == "_buffers":
            self._register("_buffers", name, value, Tensor)
        else:
            before = vars(self).get(name)
            swaps_tensor = isinstance(before, Tensor) or isinstance(value, Tensor)
            if swaps_tensor and before is not value and "_revision" in vars(self):
                self._revise()
            object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        registry = self._registry_of(name)
        if registry is None:
            object.__delattr__(self, name)
        else:
            del vars(self)[registry][name]
        self._revise()

    def __dir__(self) -> list[str]:
        members = (name for registry in _REGISTRIES for name in vars(self)[registry])
        return sorted({*super().__dir__(), *members})

    def _check_name(self, name: str, registry: str) -> None:
        if not isinstance(name, str) or not name or "." in name:
            raise KeyError(f"expected a name that is not empty and has no dot, got {name!r}")
        if self._registry_of(name) != registry and hasattr(self, name):
            raise KeyError(f"{type(self).__name__} already has an attribute {name!r}")

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter, or reserve its name with None."""
        self._check_name(name, "_parameters")
        self._register("_parameters", name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add state that is not trained. It is in `state_dict` if `persistent`."""
        self._check_name(name, "_buffers")
        self._register("_buffers", name, tensor, Tensor)
        (self._transient_buffers.discard if persistent else self._transient_buffers.add)(name)

    def add_module(self, name: str, module: Module | None) -> None:
        """Add a submodule."""
        self._check_name(name, "_modules")
        self._register("_modules", name, module, Module)

    register_module = add_module

    # Walking

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The direct submodules and their names, each once."""
        self._observe()
        return _distinct((name, each) for name, each in self._modules.items() if each is not None)

    def children(self) -> Iterator[Module]:
        """The direct submodules."""
        return (module for _, module in self.named_children())

    def _walk(self, prefix: str) -> Iterator[tuple[str, Module]]:
        self._observe()
        yield prefix, self
        for name, module in self._modules.items():
            if module is not None:
                yield from module._walk(_joined(prefix, name))

    def named_modules(
        self, *, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        """This module and all below it, with their dotted names."""
        return _distinct(self._walk(prefix)) if remove_duplicate else self._walk(prefix)

    def modules(self) -> Iterator[Module]:
        """This module and all below it."""
        return (module for _, module in self.named_modules())

    def _members(self, registry: str, prefix: str, recurse: bool, once: bool) -> Iterator[Any]:
        self._observe()
        members = (
            (_joined(path, name), member)
            for path, module in (self._walk(prefix) if recurse else [(prefix, self)])
            for name, member in vars(module)[registry].items()
            if member is not None
        )
        return _distinct(members) if once else members

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters and their dotted names."""
        return self._members("_parameters", prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """The parameters, each once."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The buffers and their dotted names."""
        return self._members("_buffers", prefix, recurse, remove_duplicate)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """The buffers, each once."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> Module:
        """The module of a dotted name."""
        found = dict(self._walk("")).get(target)
        if found is None:
            raise AttributeError(f"{type(self).__name__} has no submodule {target!r}")
        return found

    def get_parameter(self, target: str) -> Parameter:
        """The parameter of a dotted name."""
        found = dict(self.named_parameters(remove_duplicate=False)).get(target)
        if found is None:
            raise AttributeError(f"{type(self).__name__} has no parameter {target!r}")
        return found

    def get_buffer(self, target: str) -> Tensor:
        """The buffer of a dotted name."""
        found = dict(self.named_buffers(remove_duplicate=False)).get(target)
        if found is None:
            raise AttributeError(f"{type(self).__name__} has no buffer {target!r}")
        return found

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on every module, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    # Modes

    @property
    def training(self) -> bool:
        """Whether dropout drops and batch norm learns."""
        guard(self, "_training")
        return self._training

    @training.setter
    def training(self, mode: bool) -> None:
        set_attribute(self, "_training", bool(mode))

    def train(self, mode: bool = True) -> Self:
        """Put this module and all below it in training mode."""
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Put this module and all below it in evaluation mode."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the parameters' gradients."""
        clear_gradients(self.parameters(), set_to_none)

    def to(
        self, *args: Any, device: str | None = None, dtype: Any = None, non_blocking: bool = False
    ) -> Self:
        """Move every parameter and buffer, or cast the float ones. They stay the same objects."""
        place, kind = destination(args, device, dtype)
        if kind is not None and not kind.is_floating_point:
            raise TypeError(f"Module.to: expected a floating-point dtype, got {kind}")

        def converted(tensor: Tensor) -> Tensor:
            return tensor.to(place, kind if tensor.dtype.is_floating_point else None)

        with no_grad():
            tensors = [*self.parameters(), *self.buffers()]
            tensors += [tensor.grad for tensor in tensors if tensor.grad is not None]
            changes = [(old, new) for old in tensors if (new := converted(old)) is not old]
        with committing():
            for tensor, value in changes:
                tensor.data = value
        return self

    def cpu(self) -> Self:
        """Move to the CPU backend."""
        return self.to("cpu")

    def float(self) -> Self:
        """Cast to float32."""
        return self.to(_dtypes.float32)

    def double(self) -> Self:
        """Cast to float64."""
        return self.to(_dtypes.float64)

    def half(self) -> Self:
        """Cast to float16."""
        return self.to(_dtypes.float16)

    def bfloat16(self) -> Self:
        """Cast to bfloat16."""
        return self.to(_dtypes.bfloat16)

    def cuda(self, device: int | None = None) -> Self:
        """Raise: there is no CUDA backend."""
        refuse_cuda(self)

    def share_memory(self) -> Self:
        """Raise: a write binds a new buffer, which another process would not see."""
        raise NotImplementedError(
            "share_memory: processes cannot share tensors; train with tynx.distributed"
        )

    # State

    def _state(self, prefix: str = "") -> dict[str, Tensor]:
        return {
            prefix + _joined(path, name): tensor
            for path, module in self._walk("")
            for name, tensor in (*module._parameters.items(), *module._buffers.items())
            if tensor is not None and name not in module._transient_buffers
        }

    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> dict[str, Tensor]:
        """The parameters and persistent buffers by name, as aliases that follow later updates."""
        with state_lock:
            state = self._state(prefix)
            return OrderedDict((k, x if keep_vars else x.detach()) for k, x in state.items())

    def _upgraded(self, state_dict: Mapping[str, Any]) -> dict[str, Any]:
        """An imported model may have had other parameters when this state was saved."""
        state = dict(state_dict)
        for path, module in list(self.named_modules()):
            if upgrade := getattr(type(module), "_upgrade_state", None):
                upgrade(module, state, f"{path}." if path else "")
        return state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> IncompatibleKeys:
        """Copy values in. If anything does not fit, the error lists it all and nothing changes."""
        state_dict = self._upgraded(state_dict)
        own = self._state()
        renamed = {_older_key(key): key for key in own if key not in state_dict}
        state_dict = {
            key if key in own else renamed.get(key, key): value for key, value in state_dict.items()
        }
        unmatched = IncompatibleKeys(
            # As in PyTorch, weights from before batch norm had this counter still load.
            [k for k in own if k not in state_dict and not k.endswith("num_batches_tracked")],
            [key for key in state_dict if key not in own],
        )
        problems = [
            f"{title}: {', '.join(keys)}"
            for title, keys in zip(("missing keys", "unexpected keys"), unmatched, strict=True)
            if strict and keys
        ]
        shared = [
            (key, target, state_dict[key]) for key, target in own.items() if key in state_dict
        ]
        for key, target, value in shared:
            if not isinstance(value, Tensor):
                problems.append(f"{key}: expected a Tensor, got {type(value).__name__}")
            elif value.shape != target.shape:
                problems.append(
                    f"size mismatch for {key}: expected {target.shape}, got {value.shape}"
                )
        if problems:
            raise RuntimeError(
                f"cannot load state into {type(self).__name__}: " + "; ".join(problems)
            )
        with no_grad():
            values = [(target, value.to(target).clone()) for _, target, value in shared]
            with committing():
                for target, value in values:
                    assign(target, value)
        return unmatched

    def extra_repr(self) -> str:
        """The settings that `repr` shows."""
        return ""

    def __repr__(self) -> str:
        children = [f"({name}): {module!r}" for name, module in self._modules.items()]
        if not children:
            return f"{type(self).__name__}({self.extra_repr()})"
        body = "\n".join(filter(None, [self.extra_repr(), *children])).replace("\n", "\n  ")
        return f"{type(self).__name__}(\n  {body}\n)"


def clear_gradients(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    """What `zero_grad` does."""
    for parameter in parameters:
        if set_to_none:
            parameter.grad = None
        elif parameter.grad is not None:
            with no_grad():
                parameter.grad.zero_()


def _older_key(key: str) -> str:
    """The key that `nn.utils.weight_norm` gives to what its parametrization has as `key`."""
    *path, name, part = ["", "", *key.split(".")]
    suffix = {"original0": "_g", "original1": "_v"}.get(part)
    is_weight_norm = suffix and path[-1] == "parametrizations"
    return ".".join([*path[2:-1], f"{name}{suffix}"]) if is_weight_norm else key


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _distinct(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, member in named:
        if id(member) not in seen:
            seen.add(id(member))
            yield name, member
