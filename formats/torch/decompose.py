"""PyTorch's own rewrites, for the calls that no rule takes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

# These decompositions give other answers than the ops do.
_INACCURATE = (torch.ops.aten.linspace, torch.ops.aten.logspace)


def mutates(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def _decomposition(op: OpOverload) -> Callable[..., Any] | None:
    if op.overloadpacket in _INACCURATE:
        return None
    if op._can_decompose():
        return op.decompose
    # An op of `prims` knows its ATen equivalent.
    return decomposition_table.get(op) or getattr(op, "impl_aten", None)


def _traced(function: Callable[..., Any], examples: Sequence[Any]) -> fx.GraphModule:
    # With oneDNN on, an LSTM decomposes to a fused kernel and not to plain ops.
    plain_ops = torch.backends.mkldnn.flags(False, None, None, None)
    # Some of PyTorch's shape functions take symbolic sizes only in their Python versions.
    with torch.no_grad(), plain_ops, enable_python_dispatcher():
        module: fx.GraphModule = make_fx(function, tracing_mode="fake")(*examples)
    return module


def decomposed(node: fx.Node) -> fx.GraphModule | None:
    """The call in terms of other ops, with one placeholder for each node that it reads."""
    op = node.target
    assert isinstance(op, OpOverload)
    function = _decomposition(op)
    if function is None:
        return None

    def call(*inputs: Any) -> Any:
        values = dict(zip(node.all_input_nodes, inputs))
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        results: list[Any] = pytree.tree_leaves(function(*args, **kwargs))
        return results

    examples = [x.meta["val"] for x in node.all_input_nodes]
    try:
        module = _traced(call, examples)
        if any(map(mutates, module.graph.nodes)):
            module = _traced(torch.func.functionalize(module), examples)
    except Exception:  # A decomposition may raise anything for a case that it does not cover.
        return None
    return None if any(map(mutates, module.graph.nodes)) else module
