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
from texeltwin.formats.aten.elementwise import IN_TRAINING
from texeltwin.formats.aten.symbolic import item
from texeltwin.formats.builder import FOLD_LIMIT, Formula, Size, Symbol, Tensor, dummy
from texeltwin.formats.importer import REPLACED, Importer
from texeltwin.formats.spans import marked
from texeltwin.formats.torch.decompose import decomposed
from texeltwin.formats.torch.sizes import Sizes
from texeltwin.reference.dtypes import DTYPES, Array
from texeltwin.reference.errors import UnsupportedError, require
from texeltwin.reference.graph import Graph
from texeltwin.reference.inputs import Input

# In the custom metadata of a node that replays a call in a file, the path of its module.
ORIGIN_MARK = "texeltwin_origin"
# A decomposition may call its own op, as `roll` does once for each dim, or lead back to it.
_MAX_RECURSION = 8
# How many times its operands' size a result may have, where only PyTorch can fold the op.
_MAX_FOLD_GROWTH = 64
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
    if (replayed := node.meta.get("custom", {}).get(ORIGIN_MARK)) is not None:
        return str(replayed)
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return paths[-1] if paths else ""


class Converter:
    def __init__(self, ranges: Mapping[Any, Any] | None = None) -> None:
        self._importer = Importer()
        self.builder = self._importer.builder
        self.sizes = Sizes(self.builder, ranges or {})
        # By a value's name: the dtype that float32 replaced, and a constant's data in that dtype.
        self._replaced: dict[str, str] = {}
        self._originals: dict[str, torch.Tensor] = {}
        self._decomposing: list[OpOverload] = []

    def input(self, name: str, example: torch.Tensor | torch.SymInt) -> Tensor | Size:
        if isinstance(example, torch.SymInt):
            values = self.sizes.dim(example, name)
            return self.sizes.bind(example, self.builder.int_input(name, values))
        dtype = our_dtype(example.dtype, f"input {name!r}")
        dims = tuple(self.sizes.dim(n, f"{name}.shape[{i}]") for i, n in enumerate(example.shape))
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
        self._importer.refuse_unsupported("in")
        return results

    def finish(self, outputs: Sequence[Any]) -> Graph:
        graph = self._importer.finish(outputs)
        used = {dtype for name, dtype in self._replaced.items() if name in graph.bounds}
        return replace(graph, replaced_dtypes=tuple(sorted(used))) if used else graph

    def _run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs))
        value = values.__getitem__
        *body, output = _live(module.graph)
        for node in body:
            if node.op == "get_attr":
                held = operator.attrgetter(str(node.target))(module)
                values[node] = self.constant(held) if isinstance(held, torch.Tensor) else None
            elif node.op == "call_function":
                step = self._call if self._decomposing else self._try
                values[node] = step(node, value)
        return list(pytree.tree_leaves(fx.map_arg(output.args, value)))

    def _try(self, node: fx.Node, value: Lookup) -> Any:
        """Add a call. An unsupported one gives a dummy, so that one error can list them all."""
        self.builder.origin = origin = _origin(node)
        try:
            return self._call(node, value)
        except UnsupportedError as error:
            self._importer.lacks(str(error))
        except Exception as error:
            if not self._importer.unsupported:  # Otherwise a dummy result may be the cause.
                error.add_note(f"while importing {node.target} in {origin or 'the root module'}")
                raise
        return pytree.tree_map(self._dummy, node.meta.get("val"))

    def _dummy(self, example: Any) -> Any:
        if isinstance(example, torch.SymInt):
            return self.sizes.dummy(example)
        if isinstance(example, torch.SymBool | torch.SymFloat):
            return isinstance(example, torch.SymBool) or 1.0
        if not isinstance(example, torch.Tensor):
            return None
        dtype = _name(example.dtype) if _name(example.dtype) in DTYPES else "float32"
        return dummy(self.builder, list(map(self.sizes.dummy, example.shape)), dtype)

    def _call(self, node: fx.Node, value: Lookup) -> Any:
        result, example = self._result(node, value), node.meta.get("val")
        if isinstance(example, torch.SymInt) and isinstance(result, int | Symbol):
            return self.sizes.bind(example, result)
        try:
            # Of several results, only those that are used are checked, each at its `getitem`.
            return self._checked(result, example) if isinstance(example, torch.Tensor) else result
        except UnsupportedError as error:
            call = node.all_input_nodes[0] if node.target is operator.getitem else node
            raise UnsupportedError(f"{call.target}: {error}") from None

    def _result(self, node: fx.Node, value: Lookup) -> Any:
        op, example = node.target, node.meta.get("val")
        args: Any = fx.map_arg(node.args, value)
        kwargs: Any = fx.map_arg(node.kwargs, value)
        if op is operator.getitem:
            return args[0][args[1]]
        if not isinstance(op, OpOverload):
            return aten.call(self.builder, getattr(op, "__name__", str(op)), args)
        found, operands = aten.find(str(op)), pytree.tree_leaves((args, kwargs))
        if not found and isinstance(example, int | torch.SymInt):  # Such as a stride.
            return self.sizes.integer(example)
        if not found and _is_training(op, args, kwargs):
            raise UnsupportedError(f"{op}: {IN_TRAINING}")
        named = [_name(x) if isinstance(x, torch.dtype) else x for x in operands]
        if self._folds(op, operands, example) and (not found or self._is_wide(operands, example)):
            return marked(self.builder, str(op), named, lambda: self._fold(op, args, kwargs))
        if not found:
            inputs = [value(x) for x in node.all_input_nodes]
            return marked(self.builder, str(op), named, lambda: self._decompose(node, inputs))
        arguments = _by_position(op, args, kwargs)
        if found.function is item and isinstance(example, torch.SymInt):
            arguments += self.sizes.item_range(example)
        return aten.call(self.builder, str(op), arguments)

    def _fold(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        args, kwargs = pytree.tree_map_only(Tensor, self._to_torch, (args, kwargs))
        return pytree.tree_map_only(torch.Tensor, self.constant, op(*args, **kwargs))

    def _decompose(self, node: fx.Node, inputs: Sequence[Any]) -> Any:
        op = node.target
        assert isinstance(op, OpOverload)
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
        return results if isinstance(node.meta.get("val"), list | tuple) else results[0]

    def _folds(self, op: OpOverload, operands: Sequence[Any], example: Any) -> bool:
        """Whether PyTorch could evaluate the call now, with a result that is not far larger."""
        named = [x for x in operands if isinstance(x, Tensor | Symbol | Formula)]
        tensors = [x for x in named if isinstance(x, Tensor) and x.data is not None]
        if torch.Tag.nondeterministic_seeded in op.tags or len(tensors) < len(named):
            return False
        counts = [x.numel() for x in pytree.tree_leaves(example) if isinstance(x, torch.Tensor)]
        made = sum(count for count in counts if isinstance(count, int))
        return made <= _MAX_FOLD_GROWTH * max(sum(math.prod(x.shape) for x in tensors), FOLD_LIMIT)

    def _is_wide(self, operands: Sequence[Any], example: Any) -> bool:
        """Whether a call on constants is in a replaced dtype. PyTorch then folds it in that one."""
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
        self.sizes.check(result, example)
        return result


def _is_training(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a call is in training mode. A decomposition, as of an LSTM, may drop its dropout."""
    given = dict(zip((x.name for x in op._schema.arguments), args)) | dict(kwargs)
    return bool((given.get("train") or given.get("training")) and given.get("dropout", True))


def _live(graph: fx.Graph) -> list[fx.Node]:
    """The nodes that the output depends on, and the checks of sizes."""
    live: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        is_check = node.target is torch.ops.aten._assert_scalar.default
        if node.op == "output" or is_check or not live.isdisjoint(node.users):
            live.add(node)
    return [node for node in graph.nodes if node in live]
