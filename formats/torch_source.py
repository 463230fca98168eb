"""A graph as the PyTorch code that someone would have written, in the graph's own dtypes.

The code reads every size from its tensors, so that it can be exported with dynamic shapes. No text
of a graph goes into it but as a literal, so it is safe to run.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from texeltwin.reference.dtypes import FLOATS
from texeltwin.reference.errors import require
from texeltwin.reference.graph import Graph, Node, Sym
from texeltwin.reference.interpreter import literal
from texeltwin.reference.op import Meta

IMPORTS = "import torch\nimport torch.nn.functional as F"
# These take plain numbers after one tensor. Any other op gets a number as a tensor of rank 0.
_WITH_NUMBERS = "add sub mul div pow eq ne lt le gt ge clamp constant_pad_nd leaky_relu"
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%"}


def variables(graph: Graph) -> dict[str, str]:
    """A Python name for each of the graph's values. The fuzzer's own names are kept."""
    plain = re.compile(r"([ntwx]|input)[0-9]+b?")
    return {name: name if plain.fullmatch(name) else f"v{i}" for i, name in enumerate(graph.bounds)}


class _Call:
    """One node, with its operands and attributes as Python expressions."""

    def __init__(self, graph: Graph, node: Node, names: dict[str, str]) -> None:
        self.node, self.attrs, self._names, self._metas = node, node.attrs, names, graph.bounds
        self.result = self._metas[node.output]
        self.dtype = f"torch.{self.result.dtype}" if isinstance(self.result, Meta) else ""
        self.x = [self._operand(i, x) for i, x in enumerate(node.inputs)]

    def text(self, value: Any) -> str:
        if isinstance(value, tuple | list):
            return f"({', '.join(map(self.text, value))}{',' if len(value) == 1 else ''})"
        if isinstance(value, Sym):
            return self._names[value.name]
        require(value is None or isinstance(value, bool | int | float | str), "it is not a literal")
        return re.sub(r"^-?(inf|nan)$", r'float("\g<0>")', repr(value))

    def is_tensor(self, x: object) -> bool:
        return isinstance(x, str) and isinstance(self._metas[x], Meta)

    def _operand(self, position: int, x: Any) -> str:
        if x is None or self.is_tensor(x) or not self.dtype:
            return self._names[x] if isinstance(x, str) else self.text(x)
        node, dtype = self.node, self.node.working_dtype(self._metas)
        number = self._names[x] if isinstance(x, str) else self.text(literal(x, dtype).item())
        takes_numbers = node.op in _WITH_NUMBERS.split() and not any(
            map(self.is_tensor, node.inputs[1:])
        )
        is_fill = len(node.inputs) == 1
        if (takes_numbers and position > 0) or is_fill:
            return number
        return f"torch.tensor({number}, dtype=torch.{dtype})"

    def shape(self, operand: int) -> Sequence[int]:
        shape: Sequence[int] = self._metas[str(self.node.inputs[operand])].shape
        return shape

    def of(self, function: str, *operands: str, **attrs: Any) -> str:
        require(all(map(str.isidentifier, attrs)), "an attribute has no proper name")
        keywords = (f"{name}={self.text(x)}" for name, x in attrs.items())
        return f"{function}({', '.join([*operands, *keywords])})"

    def format(self, template: str) -> str:
        attrs = {name: self.text(x) for name, x in self.attrs.items()}
        return template.format(*self.x, **attrs | {"dtype": self.dtype})

    def indexed(self, index: str) -> str:
        return f"{self.x[0]}[{':, ' * self.attrs['dim']}{index}]"


def _reduce(call: _Call) -> str:
    """To PyTorch, no dims means all of them. To a graph it means none."""
    attrs, x = dict(call.attrs), call.x[0]
    if not (dims := attrs.pop("dims")):
        x, dims, attrs["keepdim"] = f"{x}[None]", (0,), False
    text = call.of(f"torch.{call.node.op}", x, call.text(dims), **attrs)
    is_widened = call.node.op == "sum" and call.result.dtype not in (*FLOATS, "int64")
    return f"{text}.to({call.dtype})" if is_widened else text


def _slice(call: _Call) -> str:
    start, end, step = (call.attrs[x] for x in ("start", "end", "step"))
    ends = f"{call.text(start)}:{'' if end is None else call.text(end)}"
    return call.indexed(ends if step == 1 else f"{ends}:{call.text(step)}")


def _index_select(call: _Call) -> str:
    dim, rank = call.attrs["dim"], len(call.shape(1))
    if call.attrs["wrap"]:
        return (
            call.indexed(call.x[1])
            if rank
            else call.indexed(f"{call.x[1]}[None]") + f".squeeze({dim:d})"
        )
    if rank == 1:
        return call.format("{0}.index_select({dim}, {1})")
    if (dim, len(call.shape(0))) == (0, 2):
        return call.format("F.embedding({1}, {0})")
    shape = "{0}.shape[:{dim}] + {1}.shape + {0}.shape[{dim} + 1 :]"
    return call.format(f"{{0}}.index_select({{dim}}, {{1}}.flatten()).reshape({shape})")


def _matmul(call: _Call) -> str:
    a, b, has_bias = call.shape(0), call.shape(1), call.node.inputs[2] is not None
    if len(a) == len(b) == 2 and has_bias:
        return call.format("torch.addmm({2}, {0}, {1}, alpha={alpha})")
    if len(a) == len(b) == 3 and a[0] == b[0] and not has_bias and call.attrs["alpha"] == 1:
        return call.format("torch.bmm({0}, {1})")
    product = "{0} @ {1}" if call.attrs["alpha"] == 1 else "{alpha} * ({0} @ {1})"
    return call.format(f"{product} + {{2}}" if has_bias else product)


def _unusual(attrs: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """Without the attributes that have their default, in every dim."""
    kept = ((k, x, set(x) if isinstance(x, tuple) else {x}) for k, x in attrs.items())
    return {k: x for k, x, own in kept if k not in defaults or own != {defaults[k]}}


def _convolution(call: _Call) -> str:
    attrs = dict(call.attrs)
    function = f"F.conv{'_transpose' if attrs.pop('transposed') else ''}{len(attrs['stride'])}d"
    attrs = _unusual(attrs, stride=1, padding=0, dilation=1, output_padding=0, groups=1)
    return call.of(function, *call.x, **attrs)


def leaves_out_stride(node: Node) -> bool:
    """Whether a pool is written with no stride, as `F.max_pool2d(x, 2)` is.

    A graph does not say. A generated node is, to test that form. A model's node is not, since the
    layers of `torch.nn` always give a stride.
    """
    return node.attrs["stride"] == node.attrs["kernel"] and not node.origin


def _pool(function: str, **more: Any) -> Callable[[_Call], str]:
    def write(call: _Call) -> str:
        attrs = {k.replace("divisor", "divisor_override"): x for k, x in call.attrs.items()}
        attrs = _unusual(attrs, padding=0, dilation=1, ceil_mode=False, divisor_override=None)
        if leaves_out_stride(call.node):
            del attrs["stride"]
        text = call.of(function, call.x[0], call.text(attrs.pop("kernel")), **attrs, **more)
        return f"{text}[1]" if more else text

    return write


def _upsample(call: _Call) -> str:
    is_batch, attrs = len(call.shape(0)) == 4, call.attrs
    x, scales = call.x[0] if is_batch else f"{call.x[0]}[None]", attrs["scales"]
    corners = {"align_corners": attrs["align_corners"]} if "align_corners" in attrs else {}
    scaled = tuple(int(n * (scale or 0)) for n, scale in zip(call.shape(0)[-2:], scales))
    if not any(scales) or scaled == call.result.shape[-2:]:
        size = {"scale_factor": scales} if any(scales) else {"size": attrs["size"]}
        text = call.of(
            "F.interpolate", x, **size, mode="bilinear" if corners else "nearest", **corners
        )
    else:
        arguments = map(call.text, (attrs["size"], *corners.values(), *scales))
        text = call.of(f"torch.ops.aten.{call.node.op}", x, *arguments)
    return text if is_batch else f"{text}[0]"


def _attention(call: _Call) -> str:
    is_flat = call.is_tensor(call.node.inputs[3]) and len(call.shape(3)) < 2
    mask = f"torch.atleast_2d({call.x[3]})" if is_flat else call.x[3]
    return call.of("F.scaled_dot_product_attention", *call.x[:3], mask, scale=call.attrs["scale"])


def _leaky_relu(call: _Call) -> str:
    has_slopes = call.is_tensor(call.node.inputs[1])
    return call.format(
        "torch.where({0} > 0, {0}, {0} * {1})" if has_slopes else "F.leaky_relu({0}, {1})"
    )


def _pad(call: _Call) -> str:
    amounts = zip(call.attrs["before"][::-1], call.attrs["after"][::-1])
    flat = call.text([side for pair in amounts for side in pair])
    return call.of("torch.constant_pad_nd", call.x[0], flat, call.x[1])


def _dequantize(call: _Call) -> str:
    codes = "{0}.view(torch.int8)" if call.attrs["encoding"] == "int4" else "{0}"
    if call.attrs["encoding"].endswith("4"):
        codes = f"torch.stack([{codes} << 4 >> 4, {codes} >> 4], -1).flatten(1)"
    levels = f"{codes}.double().unflatten(1, ({{1}}.shape[1], -1))"
    levels = levels if call.node.inputs[2] is None else f"({levels} - {{2}}[..., None])"
    return call.format(f"({levels} * {{1}}[..., None]).flatten(1).to({{dtype}})")


# Any other op is the function of its name in `torch`. A template gets the operands by number and
# the attributes by name, with the result's dtype as `dtype`.
_FORMS: dict[str, str | Callable[[_Call], str]] = {
    **{op: f"F.{op}({{0}})" for op in ("gelu", "hardsigmoid", "hardswish", "silu")},
    **dict.fromkeys(("sum", "mean", "var", "amax", "amin"), _reduce),
    **dict.fromkeys(("upsample_nearest2d", "upsample_bilinear2d"), _upsample),
    **{f"sym_{name}": f"{{0}} {sign} {{1}}" for name, sign in _OPERATORS.items()},
    "adaptive_avg_pool2d": "F.adaptive_avg_pool2d({0}, {size})",
    "arange": "torch.arange({start}, {end}, {step}, dtype={dtype})",
    "attention": _attention,
    "avg_pool2d": _pool("F.avg_pool2d"),
    "batch_norm": "F.batch_norm({0}, {3}, {4}, {1}, {2}, eps={eps})",
    "cast": "{0}.to({dtype})",
    "cat": lambda call: call.of("torch.cat", f"[{', '.join(call.x)}]", **call.attrs),
    "constant_pad_nd": _pad,
    "convolution": _convolution,
    "cumsum": "{0}.cumsum({dim}, dtype={dtype})",
    "dequantize": _dequantize,
    "div_trunc": 'torch.div({0}, {1}, rounding_mode="trunc")',
    "expand": "{0}.expand({shape})",
    "full": "torch.full({shape}, {0}, dtype={dtype})",
    "gather": "{0}.gather({dim}, {1})",
    "gelu_tanh": 'F.gelu({0}, approximate="tanh")',
    "grid_sampler_2d": "F.grid_sample({0}, {1}, {mode}, {padding}, {align_corners})",
    "index_select": _index_select,
    "item": "within({0}.flatten()[{index}].item(), {low}, {high})",
    "layer_norm": "F.layer_norm({0}, {0}.shape[-{rank} :], {1}, {2}, {eps})",
    "leaky_relu": _leaky_relu,
    "matmul": _matmul,
    "max_pool2d": _pool("F.max_pool2d"),
    "max_pool2d_indices": _pool("F.max_pool2d", return_indices=True),
    "rms_norm": "F.rms_norm({0}, {0}.shape[-{rank} :], {1}, {eps})",
    "scatter": "{0}.scatter({dim}, {1}.long(), {2})",
    "scatter_add": "{0}.scatter_add({dim}, {1}.long(), {2})",
    "slice": _slice,
    "slice_scatter": "{0}.contiguous().slice_scatter({1}, {dim}, {start}, {end}, {step})",
    "sym_formula": lambda call: call.of("sym_formula", *call.x, **call.attrs),
    "sym_size": "{0}.shape[{dim}]",
    "unfold": "{0}.unfold({dim}, {size}, {step})",
}


def _lines(graph: Graph) -> Iterator[str]:
    names = variables(graph)

    def listed(values: Sequence[str]) -> str:
        return ", ".join(names[x] for x in values)

    states = listed([x.name for x in graph.states])
    yield f"def model({listed([x.name for x in graph.inputs])}):"
    yield from [f"    global {states}"] if states else []
    for node in graph.nodes:
        call, form = _Call(graph, node, names), _FORMS.get(node.op)
        if form is None:
            text = call.of(f"torch.{node.op}", *call.x, **node.attrs)
        else:
            text = call.format(form) if isinstance(form, str) else form(call)
        yield f"    {names[node.output]} = {text}"
    if states:
        yield f"    outputs = [{listed(graph.outputs)}]"
        yield f"    {states} = {listed([x.next for x in graph.states])}"
    yield "    return outputs" if states else f"    return [{listed(graph.outputs)}]"


def model_source(graph: Graph) -> str:
    """A function `model` of the graph's inputs. Its constants and states are global `variables`.

    It needs IMPORTS. A model's integer nodes may also need `within` and `sym_formula`.
    """
    return "\n".join(_lines(graph))
