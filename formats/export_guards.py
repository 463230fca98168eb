"""The conditions on shapes that a `torch.export` program relies on, as guards. No PyTorch here."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence

from texeltwin.reference.errors import UnsupportedError
from texeltwin.reference.formula import parsed
from texeltwin.reference.graph import Guard
from texeltwin.reference.inputs import Dim, Input, IntInput

Inputs = Sequence[Input | IntInput]
# As PyTorch prints them: an argument such as L['pair'][0], and a function's module.
_SOURCE = re.compile(r"\bL((?:\[[^\[\]]*\]|\.(?!size\(|stride\(|storage_offset\()\w+)+)")
_MODULE = re.compile(r"\b(?:math\.|torch\._?sym_)")


class _Truncating(ast.NodeTransformer):
    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if not isinstance(node.op, ast.FloorDiv):
            return node
        return ast.Call(ast.Name("trunc"), [ast.BinOp(node.left, ast.Div(), node.right)], [])


def formula_of(code: str) -> str:
    """Our formula for a Python expression as PyTorch prints it."""
    return ast.unparse(parsed(_MODULE.sub("", code).replace(".size()[", ".shape[")))


def traced_guard(code: str) -> Guard:
    condition = formula_of(code)
    reason = f"torch.export traced only the shapes for which {condition}"
    # PyTorch records int(a / b) as a // b. They differ below zero, so both readings must hold.
    other = ast.unparse(_Truncating().visit(parsed(condition)))
    if other != condition and "-" in condition:
        return Guard(f"({condition}) and ({other})", f"{reason}, with // rounding either way")
    return Guard(condition, reason)


def _key(path: str) -> str:
    return "_".join(re.findall(r"[a-z0-9]+", path.lower()))


def saved_guards(codes: Sequence[str], names: Mapping[str, str]) -> list[Guard]:
    """The guards in a saved program's code. `names` maps each placeholder to its input's name.

    Export names a placeholder after the argument's path, as in pair_0 for L['pair'][0].
    """

    def renamed(source: re.Match[str]) -> str:
        key = _key(source[1])
        position = key.removeprefix("flat_args_")
        if position.isdigit() and int(position) < len(names):
            return list(names.values())[int(position)]
        # A name that Python reserves, or that is taken, has a number after it.
        for suffix in ("", r"_\d+"):
            pattern = re.escape(key.removeprefix("kwargs_")) + suffix
            found = [name for own, name in names.items() if re.fullmatch(pattern, _key(own))]
            if len(found) == 1:
                return found[0]
        raise UnsupportedError(f"a guard on shapes reads {source[0]}, which is not one input")

    return [traced_guard(_SOURCE.sub(renamed, code)) for code in codes]


def dims_of(inputs: Inputs) -> Iterator[tuple[str, int | Dim]]:
    """Each size and integer that the caller gives, with how a guard spells it."""
    for x in inputs:
        if isinstance(x, IntInput):
            yield x.name, x.low if x.low == x.high else Dim(x.low, x.high)
        else:
            yield from ((f"{x.name}.shape[{axis}]", dim) for axis, dim in enumerate(x.dims))


def root_of(size: str, dim: Dim) -> str:
    """A formula for the symbol of a dim, in terms of its size."""
    return (
        size if (dim.scale, dim.offset) == (1, 0) else f"(({size} - {dim.offset}) // {dim.scale})"
    )


def _ties(inputs: Inputs) -> Iterator[str]:
    roots: dict[str, str] = {}
    for size, dim in dims_of(inputs):
        if isinstance(dim, int):
            yield f"{size} == {dim}"
        elif (root := roots.setdefault(dim.symbol or size, root_of(size, dim))) != size:
            yield f"{size} == {root}" + (
                "" if (dim.scale, dim.offset) == (1, 0) else f" * {dim.scale} + {dim.offset}"
            )


def narrowing_guards(traced: Inputs, declared: Inputs) -> list[Guard]:
    """Guards for the sizes that a trace fixed or tied together, but that are declared as free."""
    given = set(_ties(declared))
    return [
        Guard(x, f"torch.export traced only the shapes for which {x}")
        for x in _ties(traced)
        if x not in given
    ]


def _small_dims(inputs: Inputs, least: int) -> Iterator[tuple[str, Dim, int]]:
    """Each dim whose size or symbol may be below `least`, and the size from which neither is."""
    for size, dim in dims_of([x for x in inputs if isinstance(x, Input)]):
        if isinstance(dim, Dim) and dim.low < (end := max(least * dim.scale + dim.offset, least)):
            yield size, dim, end


def small_size_guards(inputs: Inputs, least: int) -> list[Guard]:
    """Guards for a trace that assumed every size to be `least` or more, without recording it."""
    reason = "torch.export traced only such shapes, and the module does something else below that"
    return [
        Guard(f"{size} >= {end}", f"{size} must be at least {end}: {reason}")
        for size, _, end in _small_dims(inputs, least)
    ]


def unchecked_size_guards(inputs: Inputs, declared: set[str]) -> list[Guard]:
    """Guards against sizes 0 and 1, for a program whose module is not at hand to try them on.

    `declared` has the symbols whose ranges include 1. For those a size of 1 only warns: the
    program's author allowed it, and a batch of 1 is common.
    """
    reason = (
        "torch.export does not record whether the code branches on a size of 0 or 1, so the graph "
        "may be wrong here. from_torch checks that if it is given the module itself"
    )

    def guard(size: str, end: int, warns: bool) -> Guard:
        return Guard(f"{size} >= {end}", f"{size} is below {end}: {reason}", warns)

    return [
        *(guard(size, end, False) for size, _, end in _small_dims(inputs, 1)),
        *(guard(size, end, dim.symbol in declared) for size, dim, end in _small_dims(inputs, 2)),
    ]
