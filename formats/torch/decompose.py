"""PyTorch's own rewrites, for the calls that no rule takes, and in-place calls that need none."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from texeltwin.reference.errors import UnsupportedError

# What networks usually do in place, and the ops before them, whose results are new memory.
_IN_PLACE = {
    *("add_", "detach_", "div_", "dropout_", "elu_", "hardsigmoid_", "hardswish_", "hardtanh_"),
    *("leaky_relu_", "mul_", "relu_", "relu6_", "sigmoid_", "silu_", "sub_", "tanh_"),
}
_FRESH = {
    *("add", "batch_norm", "cat", "conv1d", "conv2d", "conv_transpose2d", "group_norm"),
    *("layer_norm", "lift_fresh_copy", "linear", "mul"),
}
# These decompositions give other answers than the ops do.
_INACCURATE = {"linspace", "logspace"}


def _aten_name(op: Any) -> str:
    return (
        op.overloadpacket.__name__ if isinstance(op, OpOverload) and op.namespace == "aten" else ""
    )


def functional(op: Any) -> Any:
    """`relu` for `relu_`, and so on. Any other op is returned as it is."""
    if _aten_name(op) not in _IN_PLACE:
        return op
    return getattr(getattr(torch.ops.aten, _aten_name(op)[:-1]), op._overloadname)


def mutates(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def needs_functionalizing(node: fx.Node) -> bool:
    """That traces the whole program again, which a write that nothing else sees does not need."""
    op = node.target
    if not mutates(node):
        return isinstance(op, HigherOrderOperator)
    if _aten_name(op) not in _IN_PLACE:
        return True
    written, *others = node.all_input_nodes
    private = len(written.users) == 1 and _aten_name(written.target) in _FRESH | _IN_PLACE
    dtypes = {getattr(x.meta.get("val"), "dtype", None) for x in (written, *others)}
    return not private or len(dtypes) > 1


def _decomposition(op: OpOverload) -> Callable[..., Any] | None:
    if _aten_name(op) in _INACCURATE:
        return None
    if op._can_decompose():
        return op.decompose
    # A primitive knows the ATen call that it stands for.
    return decomposition_table.get(op) or getattr(op, "impl_aten", None)


def _traced(function: Callable[..., Any], examples: Sequence[Any]) -> fx.GraphModule:
    # With oneDNN on, an LSTM decomposes to a fused kernel and not to plain ops.
    with torch.no_grad(), torch.backends.mkldnn.flags(False, None, None, None):
        module: fx.GraphModule = make_fx(function, tracing_mode="fake")(*examples)
    return module


def decomposed(node: fx.Node) -> fx.GraphModule | None:
    """The call in terms of other ops, with one placeholder for each node that it reads."""
    op = functional(node.target)
    function = _decomposition(op)
    if function is None:
        return None

    def call(*inputs: Any) -> Any:
        values = dict(zip(node.all_input_nodes, inputs))
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        results: list[Any] = pytree.tree_leaves(function(*args, **kwargs))
        return results

    examples = [x.meta["val"] for x in node.all_input_nodes]
    mode = torch._guards.detect_fake_mode(examples)
    guards = mode.shape_env.guards if mode and mode.shape_env else []
    known = len(guards)
    try:
        module = _traced(call, examples)
        if any(map(mutates, module.graph.nodes)):
            module = _traced(torch.func.functionalize(module), examples)
    except Exception:  # A decomposition declines the cases that it does not cover in any way.
        return None
    if len(guards) > known:
        raise UnsupportedError(f"{op}: PyTorch decomposes it only if {guards[known].expr}")
    return None if any(map(mutates, module.graph.nodes)) else module
