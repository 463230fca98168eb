"""From the names of ExecuTorch's CPU kernels, which write to `out`, to the functional ops."""

from texeltwin.formats import aten

_IRREGULAR = {
    "aten.any.all_out": "aten.any.default",
    "aten.any.out": "aten.any.dim",
    "aten.arange.start_out": "aten.arange.start_step",
    "aten.div.out_mode": "aten.div.Tensor_mode",
    "aten.empty.out": "aten.empty.memory_format",
    "aten.max.dim_max": "aten.max.dim",
    "aten.max.unary_out": "aten.max.default",
    "aten.mean.dtype_out": "aten.mean.default",
    "aten.mean.out": "aten.mean.dim",
    "aten.min.dim_min": "aten.min.dim",
    "aten.min.unary_out": "aten.min.default",
    "aten.sum.IntList_out": "aten.sum.dim_IntList",
    "aten.var.out": "aten.var.dim",
    "dim_order_ops._empty_dim_order.out": "aten.empty.memory_format",
    "executorch_prim.et_view.default": "aten.view.default",
}


def functional_name(name: str, overload: str) -> str:
    """The rule for `aten::add` and `out` is `aten.add.Tensor`. One with no rule keeps its name."""
    op = name.replace("::", ".")
    if known := _IRREGULAR.get(f"{op}.{overload}"):
        return known
    base, rest = op.removesuffix("_"), overload.removesuffix("out").removesuffix("_")
    candidates = [f"{base}.{rest}"] if rest else [f"{base}.default", f"{base}.Tensor"]
    candidates.append(op.removeprefix("executorch_prim."))
    return next(filter(aten.find, candidates), f"{name}.{overload}".removesuffix("."))
