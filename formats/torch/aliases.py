"""Which results of a call share memory with its operands, as in eager PyTorch."""

import itertools
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils import _pytree as pytree

from texeltwin.reference.errors import UnsupportedError


def _dataless(x: Any) -> Any:
    """A value on the meta device at the example's sizes, so that an op on it records no guard."""
    if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
        return 2 if x.node.hint is None else x.node.hint
    if not isinstance(x, torch.Tensor):
        return x
    sizes, strides = ([_dataless(n) for n in part] for part in (x.shape, x.stride()))
    return torch.empty_strided(sizes, strides, dtype=x.dtype, device="meta")


def declares_alias(op: OpOverload) -> bool:
    return any(result.alias_info for result in op._schema.returns)


def viewed(node: fx.Node) -> list[fx.Node | None]:
    """For each result, the operand that it is a view of.

    A composite op's schema cannot be trusted: `reshape` may copy, and `einsum` or dropout may not.
    """
    op = node.target
    assert isinstance(op, OpOverload)
    count = len(pytree.tree_leaves(node.meta.get("val")))
    declared = [node.all_input_nodes[0] if declares_alias(op) else None] * count
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    if not torch._C._dispatch_has_kernel_for_dispatch_key(op._name, composite):
        return declared
    given = {x: pytree.tree_map(_dataless, x.meta.get("val")) for x in node.all_input_nodes}
    args, kwargs = pytree.tree_map_only(
        torch.device,
        lambda _: torch.device("meta"),
        fx.map_arg((tuple(node.args), dict(node.kwargs)), given.__getitem__),
    )
    try:
        # The kernel that eager PyTorch runs. A decomposition in Python may copy where it does not.
        results = pytree.tree_leaves(op._op_dk(composite, *args, **kwargs))
    except Exception:  # It needs data, or a device.
        return declared
    owners = {x.untyped_storage(): own for own, x in given.items() if isinstance(x, torch.Tensor)}
    return [
        owners.get(x.untyped_storage()) if isinstance(x, torch.Tensor) else None for x in results
    ]


def guard_layout(x: torch.Tensor) -> None:
    """Rule out the sizes at which reshaping x would give a view where it now gives a copy."""
    dims = [(n, step) for n, step in zip(x.shape, x.stride()) if not statically_known_true(n == 1)]
    # PyTorch's strides take a size of 0 for 1.
    dense = [
        statically_known_true(a == torch.sym_max(1, size) * b) or a == size * b
        for (_, a), (size, b) in itertools.pairwise([*dims, (1, 1)])
    ]
    if all(map(statically_known_true, dense)):
        return
    if free_unbacked_symbols(x):
        raise UnsupportedError(
            "a write in place meets a reshape that is a view or a copy, depending on data"
        )
    for coincidence in (*(size == 1 for size, _ in dims), *dense):
        if not statically_known_true(coincidence) and bool(
            coincidence
        ):  # `bool` records the guard.
            raise UnsupportedError(
                "a write in place goes through a reshape that is a view at the example's shape "
                "but a copy at others"
            )
