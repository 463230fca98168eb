"""Rewrites an FX graph without its writes in place and its no_grad blocks.

A write gives a new value to the tensor that owns the memory, and its views are then made again.
`run_decompositions` would do much the same, but it misses the aliases that no schema declares.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from texeltwin.formats.aten import writes
from texeltwin.formats.torch.aliases import declares_alias, guard_layout, viewed
from texeltwin.formats.torch.decompose import mutates
from texeltwin.reference.errors import UnsupportedError

aten = torch.ops.aten
# Each of these ops gives a view or a copy, as its operand's strides allow.
_MAY_COPY = {"contiguous", "flatten", "ravel", "reshape", "reshape_as"}
# The views that keep every element, in order.
_RESHAPES = _MAY_COPY | {
    *("alias", "alpha_dropout", "detach", "dropout", "feature_alpha_dropout", "feature_dropout"),
    *("squeeze", "to", "type_as", "unflatten", "unsqueeze", "view", "view_as", "_unsafe_view"),
}
_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
}
# By name, how many settings come before the graph that the block runs.
_BLOCKS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}


class UnusualWriteError(UnsupportedError):
    """A write that is not one functional op's result stored in one tensor."""


def _name(op: Any) -> str:
    return str(getattr(getattr(op, "overloadpacket", op), "__name__", op))


def _all_nodes(module: fx.GraphModule) -> list[fx.Node]:
    parts = (x for x in module.modules() if isinstance(x, fx.GraphModule))
    return [node for part in parts for node in part.graph.nodes]


def autocasts(module: fx.GraphModule) -> bool:
    """Whether the graph has an autocast block, whose casts only another trace can show."""
    return any(_name(x.target) == "wrap_with_autocast" and x.args[2] for x in _all_nodes(module))


def has_undeclared_view(module: fx.GraphModule) -> bool:
    calls = (x for x in _all_nodes(module) if isinstance(x.target, OpOverload))
    return any(not declares_alias(cast(OpOverload, x.target)) and any(viewed(x)) for x in calls)


def _functional(op: OpOverload) -> OpOverload:
    """`relu` for `relu_`, `add` for `add.out`, and `__and__` for `__iand__`."""
    name = _name(op)
    name = name.replace("__i", "__") if name.endswith("__") else name.removesuffix("_")
    wanted = [str(x.type) for x in op._schema.arguments if not x.is_out]
    # `set_` copies nothing, but gives a tensor other memory.
    packet = getattr(aten, name, None) if op.namespace == "aten" and name != "set" else None
    for other in (getattr(packet, overload) for overload in (packet.overloads() if packet else ())):
        if (
            not other._schema.is_mutable
            and [str(x.type) for x in other._schema.arguments] == wanted
        ):
            return other  # type: ignore[no-any-return]
    raise UnusualWriteError(f"{op} writes in place in a way that cannot be followed")


def _target_of(node: fx.Node) -> fx.Node:
    assert isinstance(node.target, OpOverload)
    written = [
        node.args[i] if i < len(node.args) else node.kwargs.get(x.name)
        for i, x in enumerate(node.target._schema.arguments)
        if x.alias_info and x.alias_info.is_write
    ]
    if len(written) != 1 or not isinstance(written[0], fx.Node):
        raise UnusualWriteError(f"{node.target} writes in place to several tensors")
    return written[0]


def _windows_overlap(unfold: fx.Node) -> bool:
    size, step = unfold.args[2:]
    return not (isinstance(size, int) and isinstance(step, int) and step >= size)


class Functionalized:
    """A graph without its writes. `same` maps a placeholder to another that is the same tensor."""

    def __init__(self, module: fx.GraphModule, same: Mapping[fx.Node, fx.Node]) -> None:
        self._graph, self._writes = fx.Graph(), any(map(mutates, _all_nodes(module)))
        # All but the values of `_current` are nodes of the old graph.
        self._current: dict[fx.Node, fx.Node] = {}
        self._same = dict(same)
        self._results: dict[fx.Node, list[Any]] = {}
        self._viewed: dict[fx.Node, list[fx.Node | None]] = {}
        self._parents: dict[fx.Node, fx.Node] = {}
        self._views: defaultdict[fx.Node, list[fx.Node]] = defaultdict(list)
        # By owner, the operands of the reshapes that may or may not share its memory.
        self._maybe_views: defaultdict[fx.Node, list[fx.Node]] = defaultdict(list)
        self.writes_undeclared_view = False
        placeholders = module.graph.find_nodes(op="placeholder")
        starts = {node: self._graph.node_copy(node) for node in placeholders}
        self._current |= starts
        outputs = fx.map_arg(self._follow(module), self._read)
        # The placeholders that are written. Each is one more output, after the others.
        self.written = [node for node, start in starts.items() if self._current[node] is not start]
        self._graph.output([*outputs, *map(self._read, self.written)])
        self.module = fx.GraphModule(module, self._graph)

    def _own(self, node: fx.Node) -> fx.Node:
        while node in self._same:
            node = self._same[node]
        return node

    def _owner(self, node: fx.Node) -> fx.Node:
        node = self._own(node)
        return self._owner(self._parents[node]) if node in self._parents else node

    def _read(self, node: fx.Node) -> fx.Node:
        if (node := self._own(node)) not in self._current:
            self._current[node] = self._copy(node, self._read)
        return self._current[node]

    def _copy(self, node: fx.Node, read: Callable[[fx.Node], fx.Node]) -> fx.Node:
        new = self._graph.node_copy(node, read)
        if mutates(node):
            assert isinstance(node.target, OpOverload)
            outs = {x.name for x in node.target._schema.arguments if x.is_out}
            new.target = _functional(node.target)
            new.kwargs = {name: x for name, x in new.kwargs.items() if name not in outs}
        return new

    def _add(self, op: Any, args: tuple[Any, ...], like: fx.Node, at: fx.Node) -> fx.Node:
        new = self._graph.call_function(op, args)
        new.meta = {**at.meta, "val": like.meta["val"]}
        return new

    def _follow(self, module: fx.GraphModule) -> list[Any]:
        for node in module.graph.nodes:
            if (settings := _BLOCKS.get(_name(node.target))) is not None:
                held, *operands = node.args[settings:]
                body = getattr(module, held.target)
                self._same |= zip(body.graph.find_nodes(op="placeholder"), operands)
                self._results[node] = self._follow(body)
            elif node.target is operator.getitem and node.args[0] in self._results:
                self._same[node] = self._results[node.args[0]][node.args[1]]
            elif mutates(node) and torch.Tag.inplace_view not in node.target.tags:
                self._mutate(node)
            elif node.op == "call_function":
                self._read(node)
                if self._writes:
                    self._note_view(node)
        return list(pytree.tree_leaves(module.graph.output_node().args))

    def _note_view(self, node: fx.Node) -> None:
        parent = None
        if mutates(node):  # Such as `t_`, which changes only the shape.
            parent = _target_of(node)
        elif isinstance(node.target, OpOverload):
            self._viewed[node] = parents = viewed(node)
            parent = next(filter(None, parents), None)
        elif node.target is operator.getitem and node.args[0] in self._viewed:
            (call,), position = node.all_input_nodes, node.args[1]
            assert isinstance(position, int)
            if parent := self._viewed[call][position]:
                self._views[self._own(parent)].append(call)
        if parent:
            self._parents[node] = self._own(parent)
            self._views[self._own(parent)].append(node)
        if _name(node.target) in _MAY_COPY:
            for end in (node, operand := node.all_input_nodes[0]):
                self._maybe_views[self._owner(end)].append(operand)

    def _mutate(self, node: fx.Node) -> None:
        target, result = _target_of(node), self._copy(node, self._read)
        del result.meta["val"]  # It may have another dtype until it is stored.
        self._write(
            target, self._add(writes.stored_like, (result, self._read(target)), node, node), node
        )
        self._same[node] = target

    def _write(self, node: fx.Node, value: fx.Node, at: fx.Node) -> None:
        node = self._own(node)
        if node in self._parents:
            self._write(self._parents[node], self._carried_back(node, value, at), at)
        else:
            for operand in self._maybe_views.pop(node, ()):
                guard_layout(operand.meta["val"])
            self._forget_views(node)
        self._current[node] = value

    def _forget_views(self, owner: fx.Node) -> None:
        pending = [owner]
        while pending:
            for view in self._views[pending.pop()]:
                self._current.pop(view, None)
                pending.append(view)

    def _carried_back(self, view: fx.Node, value: fx.Node, at: fx.Node) -> fx.Node:
        """The new value of a view's parent, once `value` is written to the view."""
        parent = self._parents[view]
        call = view.all_input_nodes[0] if view.target is operator.getitem else view
        assert isinstance(call.target, OpOverload)
        self.writes_undeclared_view |= not declares_alias(call.target)
        old, name, example = self._read(parent), _name(call.target).rstrip("_"), view.meta["val"]
        if name in _RESHAPES:
            return self._add(aten.reshape_as.default, (value, old), old, at)
        if call.target in _SCATTERS and not call.kwargs:
            window = fx.map_arg(call.args[1:], self._read)
            return self._add(_SCATTERS[call.target], (old, value, *window), old, at)
        repeats = any(isinstance(step, int) and step == 0 for step in example.stride())
        if repeats or name == "as_strided" or (name == "unfold" and _windows_overlap(call)):
            raise UnsupportedError(f"{at.target} writes through {name}, whose elements may overlap")
        # Any other view is applied to the elements' numbers, which shows where each one goes.
        numbers = self._as_numbers(self._add(writes.element_numbers, (old,), old, at))
        places = self._as_numbers(
            self._copy(call, lambda x: numbers if self._own(x) is parent else self._read(x))
        )
        if view is not call:
            places = self._as_numbers(self._copy(view, lambda _: places))
        return self._add(writes.put_elements, (old, places, value), old, at)

    @staticmethod
    def _as_numbers(node: fx.Node) -> fx.Node:
        def retyped(x: torch.Tensor) -> torch.Tensor:
            return x.new_empty_strided(x.shape, x.stride(), dtype=torch.int32)

        node.meta["val"] = pytree.tree_map_only(torch.Tensor, retyped, node.meta["val"])
        return node
