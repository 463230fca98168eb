"""PyTorch's own rewrites, for the calls that no rule takes."""

import contextlib
import functools
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import make_fx


@functools.cache
def functional(op: Any) -> Any:
    """`relu` for `relu_`. Any other op is returned as it is."""
    if isinstance(op, OpOverload) and torch.Tag.inplace_view not in op.tags:
        namespace, name, overload = str(op).split(".")
        if namespace == "aten" and name.endswith("_") and not name.endswith("__"):
            return getattr(getattr(torch.ops.aten, name[:-1], None), overload, op)
    return op


def decomposed(node: fx.Node) -> fx.GraphModule | None:
    """The call in terms of other ops, with one placeholder for each node that it reads."""
    op = functional(node.target)
    function = op.decompose if op._can_decompose() else decomposition_table.get(op)
    if function is None:
        return None

    def call(*inputs: Any) -> Any:
        values = dict(zip(node.all_input_nodes, inputs))
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        return function(*args, **kwargs)

    examples = [x.meta["val"] for x in node.all_input_nodes]
    with contextlib.suppress(Exception), enable_python_dispatcher(), torch.no_grad():
        module: fx.GraphModule = make_fx(torch.func.functionalize(call), tracing_mode="fake")(
            *examples
        )
        if all(x.target is not op for x in module.graph.nodes):
            return module
    return None
