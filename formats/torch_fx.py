"""Feeds the calls of a functional FX graph to the rules.

A call with no rule is evaluated by PyTorch if its operands are constants, or else decomposed.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from texeltwin.formats import aten
from texeltwin.formats.aten.promotion import as_tensor, default_dtype
from texeltwin.formats.builder import Builder, Size, Tensor
from texeltwin.formats.torch_decompose import decomposed, functional
from texeltwin.formats.torch_sizes import Sizes
from texeltwin.reference.dtypes import DTYPES, Array
from texeltwin.reference.errors import Error, UnsupportedError
from texeltwin.reference.graph import Graph
from texeltwin.reference.inputs import Dim, Input, IntInput

REPLACED = ("float64", "bfloat16")
# Stands for the result of a call that could not be imported, so that later calls are tried too.
_MISSING = object()


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def our_dtype(dtype: torch.dtype) -> str:
    if _name(dtype) not in (*DTYPES, *REPLACED):
        raise UnsupportedError(f"dtype {_name(dtype)} is not supported")
    return "float32" if _name(dtype) in REPLACED else _name(dtype)


def _copied(tensor: torch.Tensor) -> Array:
    dtype = getattr(torch, our_dtype(tensor.dtype))
    return tensor.detach().to("cpu", dtype, copy=True).numpy()


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, torch.dtype):
        return our_dtype(value)
    if isinstance(value, complex):
        raise UnsupportedError("complex numbers are not supported")
    return None if isinstance(value, torch.device | torch.layout | torch.memory_format) else value


def _by_position(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    rest = op._schema.arguments[len(args) :]
    return _plain([*args, *(kwargs.get(x.name, x.default_value) for x in rest)])


def _origin(node: fx.Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return paths[-1] if paths else ""


class Converter:
    def __init__(self, ranges: Mapping[Any, Any] | None = None) -> None:
        self.builder = Builder()
        self._sizes = Sizes(self.builder, ranges or {})
        # By a value's name: the dtype that float32 stands for, and a constant's data in that dtype.
        self._replaced: dict[str, str] = {}
        self._originals: dict[str, torch.Tensor] = {}
        self._unsupported: dict[str, str] = {}

    def input(self, name: str, example: torch.Tensor | torch.SymInt) -> Tensor | Size:
        if isinstance(example, torch.SymInt):
            dim = self._sizes.dim(example)
            low, high = (dim.low, dim.high) if isinstance(dim, Dim) else (dim, dim)
            return self._sizes.bind(example, self.builder.int_input(IntInput(name, low, high)))
        dims = tuple(map(self._sizes.dim, example.shape))
        return self._checked(
            self.builder.input(Input(name, our_dtype(example.dtype), dims)), example
        )

    def constant(self, tensor: torch.Tensor, name: str = "constant") -> Tensor:
        result = self.builder.constant(_copied(tensor), name)
        if _name(tensor.dtype) in REPLACED:
            self._originals[result.name] = tensor
        return self._checked(result, tensor)

    def state(self, tensor: torch.Tensor, name: str) -> Tensor:
        return self._checked(self.builder.state(_copied(tensor), name), tensor)

    def run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
        """The module's results, given a value for each placeholder."""
        results = self._run(module, inputs, top=True)
        if self._unsupported:
            lines = (f"{op} (in {at})" if at else op for op, at in self._unsupported.items())
            raise UnsupportedError("cannot import these ops:\n  " + "\n  ".join(lines))
        return results

    def finish(self, outputs: Sequence[Any]) -> Graph:
        """A number among the outputs becomes a tensor of rank 0, and None is left out."""
        b = self.builder
        graph = b.finish([as_tensor(b, x, default_dtype(x)) for x in outputs if x is not None])
        used = {dtype for name, dtype in self._replaced.items() if name in graph.bounds}
        return replace(graph, replaced_dtypes=tuple(sorted(used))) if used else graph

    def _run(self, module: fx.GraphModule, inputs: Sequence[Any], top: bool) -> list[Any]:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs))

        def value(node: fx.Node) -> Any:
            return values[node] if node in values else self._sizes.integer(node.meta["val"])

        for node in _live(module.graph):
            if top:
                self.builder.origin = _origin(node)
            if node.op == "output":
                return list(
                    pytree.tree_leaves(fx.map_arg(node.args, lambda x: self._try(value, x)))
                )
            if node.op == "get_attr":
                held = operator.attrgetter(str(node.target))(module)
                values[node] = self.constant(held) if isinstance(held, torch.Tensor) else None
            elif node.op == "call_function" and not _is_size(node):
                values[node] = (
                    self._try(self._call, node, value) if top else self._call(node, value)
                )
        raise Error("the graph has no output")

    def _try(self, function: Any, *args: Any) -> Any:
        try:
            return function(*args)
        except UnsupportedError as error:
            self._unsupported.setdefault(str(error), self.builder.origin)
            node = args[0]
            return pytree.tree_map_only(
                torch.Tensor, self._stand_in, node.meta.get("val", _MISSING)
            )

    def _stand_in(self, example: torch.Tensor) -> Any:
        try:
            shape = [self._sizes.integer(size) for size in example.shape]
            dtype = our_dtype(example.dtype)
        except UnsupportedError:
            return _MISSING
        b = self.builder
        return b.clone(b.op("full", 0, shape=(), dtype=dtype)).op("expand", shape=shape)

    def _call(self, node: fx.Node, value: Any) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), value)
        op, example = functional(node.target), node.meta.get("val")
        operands = pytree.tree_leaves((args, kwargs))
        if any(x is _MISSING for x in operands):
            if isinstance(op, OpOverload) and not aten.find(str(op)) and not decomposed(node):
                raise UnsupportedError(str(op))
            return _MISSING
        if op is operator.getitem:
            return args[0][args[1]]
        if not isinstance(op, OpOverload):
            raise UnsupportedError(getattr(op, "__name__", str(op)))
        has_rule = aten.find(str(op)) is not None
        if self._is_constant(op, operands) and (not has_rule or self._is_wide(operands, example)):
            args, kwargs = pytree.tree_map_only(Tensor, self._to_torch, (args, kwargs))
            return pytree.tree_map_only(torch.Tensor, self.constant, op(*args, **kwargs))
        if has_rule:
            result = aten.call(self.builder, str(op), _by_position(op, args, kwargs))
        else:
            result = self._decompose(node, [value(x) for x in node.all_input_nodes])
        try:
            return self._checked(result, example)
        except Error as error:
            raise type(error)(f"{op}: {error}") from None

    def _decompose(self, node: fx.Node, inputs: Sequence[Any]) -> Any:
        module = decomposed(node)
        if module is None:
            raise UnsupportedError(str(node.target))
        try:
            results = self._run(module, inputs, top=False)
        except UnsupportedError as error:
            raise UnsupportedError(f"{node.target}, which needs {error}") from None
        return results if isinstance(node.meta["val"], list | tuple) else results[0]

    def _is_constant(self, op: OpOverload, operands: Sequence[Any]) -> bool:
        if torch.Tag.nondeterministic_seeded in op.tags:
            return False
        named = (x for x in operands if isinstance(x, Tensor | Size) and not isinstance(x, int))
        return all(isinstance(x, Tensor) and x.data is not None for x in named)

    def _is_wide(self, operands: Sequence[Any], example: Any) -> bool:
        """Constants worked out in float64 keep that precision until they are used."""
        if isinstance(example, torch.Tensor) and _name(example.dtype) in REPLACED:
            return True
        return any(isinstance(x, Tensor) and x.name in self._originals for x in operands)

    def _to_torch(self, x: Tensor) -> torch.Tensor:
        return self._originals[x.name] if x.name in self._originals else torch.tensor(x.data.copy())

    def _checked(self, result: Any, example: Any) -> Any:
        if isinstance(example, list | tuple):
            return [self._checked(x, item) for x, item in zip(result, example)]
        if isinstance(example, torch.SymInt):
            return self._sizes.bind(example, result)
        if isinstance(example, torch.Tensor):
            if result.dtype != our_dtype(example.dtype):
                raise Error(f"its dtype is {result.dtype} here, but {example.dtype} in PyTorch")
            if _name(example.dtype) in REPLACED:
                self._replaced[result.name] = _name(example.dtype)
            self._sizes.check(result, example)
        return result


def _is_size(node: fx.Node) -> bool:
    """An integer that follows from shapes. It is built from its expression, where it is used."""
    is_integer = isinstance(node.meta.get("val"), int | torch.SymInt)
    return is_integer and not node.meta.get("unbacked_bindings")


def _live(graph: fx.Graph) -> list[fx.Node]:
    """The nodes that the output depends on. Assertions are not among them."""
    live: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.op == "output" or not live.isdisjoint(node.users):
            live.add(node)
    return [node for node in graph.nodes if node in live]
