"""State that `forward` keeps by assignment, which `torch.export` would freeze at its first value.

A tensor that is replaced by one of the same shape and dtype becomes a buffer during the export.
"""

import contextlib
import logging
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

_OPAQUE = (types.ModuleType, torch.Tensor, logging.Logger)
_MUTABLE = (dict, list, deque, set, np.ndarray, torch.nn.Module, torch.Tensor)
_TABLES = ("_buffers", "_modules", "_parameters")
_MISSING = object()


class NewStateError(Exception):
    """The export has to begin again, with more tensors as buffers."""


def _contents(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, types.CellType):
        with contextlib.suppress(ValueError):  # It is empty.
            return {"": holder.cell_contents}
        return {}
    if isinstance(holder, np.ndarray):
        return {"": holder.tobytes()}
    if isinstance(holder, set):
        return {"": frozenset(holder)}
    if isinstance(holder, type):
        return dict(vars(holder))
    return dict(holder.items() if isinstance(holder, dict) else enumerate(holder))


def _put(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, types.CellType):
        holder.cell_contents = value
    elif isinstance(holder, np.ndarray):
        holder[...] = np.frombuffer(value, holder.dtype).reshape(holder.shape)
    elif isinstance(holder, set):
        holder.clear()
        holder.update(value)
    elif isinstance(holder, type):
        setattr(holder, key, value)
    else:
        holder[key] = value


def _is_internal(key: Any) -> bool:
    """Whether a key is an attribute of Python's own, or a table of hooks, which export changes."""
    return isinstance(key, str) and (key[:2] == "__" or (key[:1] == "_" and "hook" in key))


def _same(a: Any, b: Any) -> bool:
    plain = (int, float, str, bytes, frozenset, torch.dtype, torch.device)
    return a is b or (type(a) is type(b) and isinstance(a, plain) and a == b)


class _Place(NamedTuple):
    """Somewhere that a value can be assigned: a key of a dict or list, or a closure's variable."""

    holder: Any
    key: Any
    path: str
    value: Any

    @property
    def identity(self) -> tuple[int, Any]:
        return id(self.holder), self.key


class Snapshot:
    """The present contents of every mutable object that can be reached from a module."""

    def __init__(self, root: torch.nn.Module) -> None:
        self._holders: dict[int, tuple[Any, str, dict[Any, Any]]] = {}
        self._seen: dict[int, Any] = {}
        pending: list[tuple[Any, str]] = [(root, "")]
        while pending:
            value, path = pending.pop()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                pending += self._visit(value, path)

    def _visit(self, value: Any, path: str) -> Iterator[tuple[Any, str]]:
        if isinstance(value, dict | list | deque | types.CellType):
            self._holders[id(value)] = value, path, (contents := _contents(value))
            named = ((key, x) for key, x in contents.items() if not _is_internal(key))
            yield from ((x, self._joined(path, key)) for key, x in named)
        elif isinstance(value, set) or (isinstance(value, np.ndarray) and value.dtype != object):
            self._holders[id(value)] = value, path, _contents(value)
        elif isinstance(value, type):
            if issubclass(value, torch.nn.Module) and not value.__module__.startswith("torch."):
                self._holders[id(value)] = value, value.__name__, (contents := _contents(value))
                named = ((key, x) for key, x in contents.items() if isinstance(x, _MUTABLE))
                yield from ((x, key) for key, x in named if not _is_internal(key))
        elif isinstance(value, tuple):
            yield from ((x, self._joined(path, i)) for i, x in enumerate(value))
        elif isinstance(value, types.MethodType):
            yield value.__self__, path
        elif isinstance(value, types.FunctionType):
            if not str(value.__module__).startswith("torch."):
                code, scope = value.__code__, value.__globals__
                self._holders.setdefault(id(scope), (scope, "", dict(scope)))
                yield from zip(value.__closure__ or (), code.co_freevars)
                yield from (
                    (scope[x], x) for x in code.co_names if isinstance(scope.get(x), _MUTABLE)
                )
        elif not isinstance(value, _OPAQUE) and isinstance(getattr(value, "__dict__", None), dict):
            yield from ((vars(value), path), (type(value), path))

    @staticmethod
    def _joined(path: str, key: Any) -> str:
        return path if key in _TABLES else f"{path}.{key}".strip(".")

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [x for x in self._seen.values() if isinstance(x, torch.Tensor)]

    def changes(self, latest: Callable[[Any], Any] = lambda x: x) -> Iterator[tuple[_Place, Any]]:
        """Each place whose value has changed since the snapshot, and its new value."""
        for holder, path, before in self._holders.values():
            after = _contents(holder)
            for key in before | after:
                old, new = before.get(key, _MISSING), latest(after.get(key, _MISSING))
                if not _same(old, new) and not _is_internal(key):
                    yield _Place(holder, key, self._joined(path, key), old), new

    def replace_changed(self, value: Any) -> None:
        """Replace every changed value with `value`, except a tensor that replaced a tensor."""
        for place, new in list(self.changes()):
            if isinstance(place.value, torch.Tensor) and isinstance(new, torch.Tensor):
                continue
            parents = [
                (holder, key)
                for holder, _, contents in self._holders.values()
                for key, x in contents.items()
                if x is place.holder
            ]
            for holder, key in parents or [(place.holder, place.key)]:
                _put(holder, key, value)

    def restore(self) -> None:
        for place, _ in list(self.changes()):
            holder = place.holder
            if isinstance(holder, list | deque):
                holder.clear()
                holder.extend(self._holders[id(holder)][2].values())
            elif place.value is not _MISSING:
                _put(holder, place.key, place.value)
            elif isinstance(holder, dict):
                del holder[place.key]
            elif isinstance(holder, type):
                delattr(holder, place.key)


class _DataAssignments(TorchFunctionMode):
    """Export does not see `x.data = y`, so this passes y wherever x is used after that."""

    def __init__(self) -> None:
        super().__init__()
        self._replaced: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def latest(self, x: Any) -> Any:
        return self._replaced[id(x)][1] if id(x) in self._replaced else x

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        of_data = getattr(func, "__self__", None) is torch.Tensor.data
        if of_data and func.__name__ == "__set__":
            self._replaced[id(args[0])] = args[0], self.latest(args[1]).detach()
            return None
        if self._replaced:
            args, kwargs = pytree.tree_map(self.latest, (args, kwargs))
        return args[0].detach() if of_data else func(*args, **kwargs or {})


def _is_like(old: Any, new: Any) -> bool:
    if not isinstance(old, torch.Tensor) or not isinstance(new, torch.Tensor):
        return False
    fixed = all(isinstance(size, int) for size in new.shape)
    return fixed and (old.shape, old.dtype) == (new.shape, new.dtype)


class Assignments:
    """What a module's `forward` assigns, as found over one or more exports."""

    def __init__(self, root: torch.nn.Module) -> None:
        self._root = root
        self._states: dict[str, _Place] = {}
        # The paths of the assigned values that cannot be state.
        self.others: list[str] = []

    @property
    def paths(self) -> dict[str, str]:
        """By the name of each buffer, the path of the tensor that it stands for."""
        return {name: place.path for name, place in self._states.items()}

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """A context in which to export. It notes assignments, and then restores the module."""
        root, before = self._root, Snapshot(self._root)
        for name, place in self._states.items():
            root.register_buffer(name, _contents(place.holder)[place.key].detach().clone())
        call = contextlib.ExitStack()
        ending: list[Callable[[Any], Any]] = []
        try:
            with (
                root.register_forward_pre_hook(
                    lambda *_: ending.append(self._begin(call)), prepend=True
                ),
                root.register_forward_hook(lambda _, __, result: ending.pop()(result)),
                root.register_forward_hook(lambda *_: call.close(), always_call=True),
            ):
                yield
        finally:
            before.restore()

    def _begin(self, call: contextlib.ExitStack) -> Callable[[Any], Any]:
        call.callback(Snapshot(self._root).restore)
        # Export's own watch on assigned buffers would count them twice.
        hooks = torch.nn.modules.module._global_buffer_registration_hooks
        call.callback(hooks.update, dict(hooks))
        hooks.clear()
        for name, place in self._states.items():
            # A copy, since the model may return the old value after it has assigned the new one.
            _put(place.holder, place.key, self._root.get_buffer(name).clone())
        start, data = Snapshot(self._root), _DataAssignments()
        call.enter_context(data)
        return lambda result: self._end(start, data, result)

    def _end(self, start: Snapshot, data: _DataAssignments, result: Any) -> Any:
        known = {place.identity for place in self._states.values()}
        self.others = []
        for place, new in start.changes(data.latest):
            if not _is_like(place.value, new):
                self.others.append(place.path)
            elif place.identity not in known:
                self._states[f"assigned_state_{len(self._states)}"] = place
        if len(self._states) > len(known):
            raise NewStateError
        for name, place in self._states.items():
            self._root.get_buffer(name).copy_(_contents(place.holder)[place.key].detach())
        return pytree.tree_map(data.latest, result)
