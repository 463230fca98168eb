"""Feeds the calls of a functional FX graph to the rules.

A call with no rule is evaluated by PyTorch if its operands are constants, or else decomposed.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from texeltwin.formats import aten
from texeltwin.formats.aten.promotion import as_tensor, default_dtype
from texeltwin.formats.aten.symbolic import item
from texeltwin.formats.builder import FOLD_LIMIT, Builder, Size, Symbol, Tensor, stand_in
from texeltwin.formats.torch.decompose import decomposed, functional
from texeltwin.formats.torch.sizes import Sizes
from texeltwin.reference.dtypes import DTYPES, Array
from texeltwin.reference.errors import UnsupportedError, require
from texeltwin.reference.graph import Graph
from texeltwin.reference.inputs import Input

REPLACED = ("float64", "bfloat16")
_FLOAT_ARITHMETIC = {
    "add": "aten.add.Tensor",
    "sub": "aten.sub.Tensor",
    "mul": "aten.mul.Tensor",
    "truediv": "aten.div.Tensor",
    "pow": "aten.pow.Tensor_Tensor",
    "neg": "aten.neg.default",
    "sym_float": "aten.alias.default",
    "sym_sqrt": "aten.sqrt.default",
    "_sym_sqrt": "aten.sqrt.default",
}
# A decomposition may call its own op, as `roll` does once for each dim, or lead back to it.
_MAX_RECURSION = 8
Lookup = Callable[[fx.Node], Any]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def our_dtype(dtype: torch.dtype, of: str = "a tensor") -> str:
    if _name(dtype) not in (*DTYPES, *REPLACED):
        raise UnsupportedError(f"{of} is {_name(dtype)}, which is not supported")
    return "float32" if _name(dtype) in REPLACED else _name(dtype)


def _copied(tensor: torch.Tensor) -> Array:
    require(not tensor.is_meta, "a weight is on the meta device, so it has no data")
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
    return list(map(_plain, [*args, *(kwargs.get(x.name, x.default_value) for x in rest)]))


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
        self._decomposing: list[OpOverload] = []

    def input(self, name: str, example: torch.Tensor | torch.SymInt) -> Tensor | Size:
        if isinstance(example, torch.SymInt):
            return self._sizes.bind(example, self.builder.int_input(name, self._sizes.dim(example)))
        dtype = our_dtype(example.dtype, f"input {name!r}")
        dims = tuple(map(self._sizes.dim, example.shape))
        return self._checked(self.builder.input(Input(name, dtype, dims)), example)

    def constant(self, tensor: torch.Tensor, name: str = "constant") -> Tensor:
        result = self.builder.constant(_copied(tensor), name)
        if _name(tensor.dtype) in REPLACED:
            self._originals[result.name] = tensor
        return self._checked(result, tensor)

    def state(self, tensor: torch.Tensor, name: str) -> Tensor:
        return self._checked(self.builder.state(_copied(tensor), name), tensor)

    def run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
        """The module's results, given a value for each placeholder."""
        results = self._run(module, inputs)
        if self._unsupported:
            lines = (f"{op} (in {at})" if at else op for op, at in self._unsupported.items())
            raise UnsupportedError("cannot import these ops:\n  " + "\n  ".join(lines))
        return results

    def finish(self, outputs: Sequence[Any]) -> Graph:
        """A number among the outputs becomes a tensor of rank 0, and None is left out."""
        b = self.builder
        tensors = [as_tensor(b, x, default_dtype(x)) for x in outputs if x is not None]
        for guard, violation in self._sizes.violations():
            # A graph has no assertions, but this view is free and fails unless its index is 0.
            b.origin = f"torch.export traced only the shapes for which {guard}"
            tensors[:1] = [
                x.op("unsqueeze", dim=0).op("select", dim=0, index=violation) for x in tensors[:1]
            ]
        graph = b.finish(tensors)
        used = {dtype for name, dtype in self._replaced.items() if name in graph.bounds}
        return replace(graph, replaced_dtypes=tuple(sorted(used))) if used else graph

    def _run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs))

        def value(node: fx.Node) -> Any:
            return values[node] if node in values else self._sizes.integer(node.meta["val"])

        *body, output = _live(module.graph)
        for node in body:
            if node.op == "get_attr":
                held = operator.attrgetter(str(node.target))(module)
                values[node] = self.constant(held) if isinstance(held, torch.Tensor) else None
            elif node.op == "call_function" and not _is_size(node):
                step = self._call if self._decomposing else self._try
                values[node] = step(node, value)
        return list(pytree.tree_leaves(fx.map_arg(output.args, value)))

    def _try(self, node: fx.Node, value: Lookup) -> Any:
        """An unsupported call is noted and stood in for, so that one error can list them all."""
        self.builder.origin = origin = _origin(node)
        try:
            return self._call(node, value)
        except UnsupportedError as error:
            self._unsupported.setdefault(str(error), origin)
        except Exception as error:
            if not self._unsupported:  # Otherwise a stand-in may be the cause.
                error.add_note(f"while importing {node.target} in {origin or 'the root module'}")
                raise
        return pytree.tree_map(self._stand_in, node.meta.get("val"))

    def _stand_in(self, example: Any) -> Any:
        if isinstance(example, torch.SymInt):
            return self._sizes.stand_in(example)
        if not isinstance(example, torch.Tensor):
            return None
        dtype = _name(example.dtype) if _name(example.dtype) in DTYPES else "float32"
        return stand_in(self.builder, list(map(self._sizes.stand_in, example.shape)), dtype)

    def _call(self, node: fx.Node, value: Lookup) -> Any:
        result, example = self._result(node, value), node.meta.get("val")
        if isinstance(example, torch.SymInt) and not isinstance(result, Tensor):
            return self._sizes.bind(example, result)
        try:
            # Of several results, only those that are used are checked, each at its `getitem`.
            return self._checked(result, example) if isinstance(example, torch.Tensor) else result
        except UnsupportedError as error:
            call = node.all_input_nodes[0] if node.target is operator.getitem else node
            raise UnsupportedError(f"{call.target}: {error}") from None

    def _result(self, node: fx.Node, value: Lookup) -> Any:
        op, example = functional(node.target), node.meta.get("val")
        args: Any = fx.map_arg(node.args, value)
        kwargs: Any = fx.map_arg(node.kwargs, value)
        if op is operator.getitem:
            return args[0][args[1]]
        if not isinstance(op, OpOverload):
            return self._float_arithmetic(getattr(op, "__name__", str(op)), args, example)
        found, operands = aten.find(str(op)), pytree.tree_leaves((args, kwargs))
        if self._is_constant(op, operands) and (not found or self._is_wide(operands, example)):
            args, kwargs = pytree.tree_map_only(Tensor, self._to_torch, (args, kwargs))
            return pytree.tree_map_only(torch.Tensor, self.constant, op(*args, **kwargs))
        if not found:
            return self._decompose(node, [value(x) for x in node.all_input_nodes])
        arguments = _by_position(op, args, kwargs)
        if found.function is item and isinstance(example, torch.SymInt):
            arguments += self._sizes.item_range(example)
        return aten.call(self.builder, str(op), arguments)

    def _float_arithmetic(self, name: str, args: Sequence[Any], example: Any) -> Any:
        """The host computes only integers, so `size ** -0.5` becomes a tensor of rank 0."""
        if name not in _FLOAT_ARITHMETIC or not isinstance(example, torch.SymFloat | float):
            raise UnsupportedError(name)
        operands = [
            x if isinstance(x, int | float) else as_tensor(self.builder, x, "float32") for x in args
        ]
        return aten.call(self.builder, _FLOAT_ARITHMETIC[name], operands)

    def _decompose(self, node: fx.Node, inputs: Sequence[Any]) -> Any:
        op = functional(node.target)
        module = decomposed(node) if self._decomposing.count(op) < _MAX_RECURSION else None
        if module is None:
            raise UnsupportedError(str(op))
        self._decomposing.append(op)
        try:
            results = self._run(module, inputs)
        except UnsupportedError as error:
            # The cause is worth naming, unless it is the same op under another name.
            cause = str(error).split(", which needs ")[-1]
            alias = f".{op.overloadpacket.__name__}." in cause and ":" not in cause
            raise UnsupportedError(str(op) if alias else f"{op}, which needs {cause}") from None
        finally:
            self._decomposing.pop()
        return results if isinstance(node.meta["val"], list | tuple) else results[0]

    def _is_constant(self, op: OpOverload, operands: Sequence[Any]) -> bool:
        if torch.Tag.nondeterministic_seeded in op.tags:
            return False
        named = (x for x in operands if isinstance(x, Tensor | Symbol))
        return all(isinstance(x, Tensor) and x.data is not None for x in named)

    def _is_wide(self, operands: Sequence[Any], example: Any) -> bool:
        """Constants worked out in float64 keep that precision until they are used."""
        tensors = [x for x in operands if isinstance(x, Tensor)]
        if isinstance(example, torch.Tensor):
            if example.numel() > max(sum(math.prod(x.shape) for x in tensors), FOLD_LIMIT):
                return False
            if _name(example.dtype) in REPLACED:
                return True
        return any(x.name in self._originals for x in tensors)

    def _to_torch(self, x: Tensor) -> torch.Tensor:
        if x.name in self._originals:
            return self._originals[x.name]
        return torch.from_numpy(self.builder.constants[x.name].copy())

    def _checked(self, result: Tensor, example: torch.Tensor) -> Tensor:
        if result.dtype != our_dtype(example.dtype):
            raise UnsupportedError(f"its dtype would be {result.dtype}, not {_name(example.dtype)}")
        if _name(example.dtype) in REPLACED:
            self._replaced[result.name] = _name(example.dtype)
        self._sizes.check(result, example)
        return result


def _is_size(node: fx.Node) -> bool:
    """An integer that follows from shapes. It is built from its expression, where it is used."""
    found = aten.find(str(node.target))
    reads_data = found is not None and found.function is item
    return isinstance(node.meta.get("val"), int | torch.SymInt) and not reads_data


def _live(graph: fx.Graph) -> list[fx.Node]:
    """The nodes that the output depends on. Assertions are not among them."""
    live: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.op == "output" or not live.isdisjoint(node.users):
            live.add(node)
    return [node for node in graph.nodes if node in live]
