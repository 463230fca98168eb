"""Each op has every part that docs/architecture.md lists under "Adding an op"."""

import re
from pathlib import Path

import pytest

import texeltwin.accelerated.ops
import texeltwin.fuzz.generate.ops  # noqa: F401  These two fill their registries.
from texeltwin.accelerated.lowering.registry import LOWERINGS
from texeltwin.backends.torch import KERNELS
from texeltwin.cli import ops
from texeltwin.fuzz.generate.draft import GENERATORS
from texeltwin.fuzz.generate.plan import Plan
from texeltwin.fuzz.judge.probe_data import PROBERS
from texeltwin.reference.dtypes import FLOATS
from texeltwin.reference.ops import OPS
from texeltwin.reference.ops.elementwise import ARITIES
from texeltwin.shaders import BUILT_IN

MANUAL = Path(__file__).parents[1] / "docs/ops.md"


def with_function_in(shader):
    return set(re.findall(r"\bop_(\w+)\(", (BUILT_IN / shader).read_text()))


def test_every_op_has_all_its_parts():
    floats = {name for name in ARITIES if set(OPS[name].dtypes) & set(FLOATS)}
    integers = {name for name in ARITIES if set(OPS[name].dtypes) - set(FLOATS)}
    missing = {
        "a declaration in reference/ops/": {*LOWERINGS, *GENERATORS, *KERNELS, *PROBERS} - {*OPS},
        "a lowering in accelerated/ops/": OPS.keys() - LOWERINGS.keys(),
        "a function in float_math.glsl": floats - with_function_in("float_math.glsl"),
        "a function in integer_math.glsl": integers - with_function_in("integer_math.glsl"),
        "a generator in fuzz/generate/ops/": OPS.keys() - GENERATORS.keys(),
        "a kernel in backends/torch/": OPS.keys() - KERNELS.keys(),
        "a prober in fuzz/judge/": {x for x, op in OPS.items() if op.terms} ^ PROBERS.keys(),
        "a row in docs/ops.md": {x for x in OPS if f"| `{x}` |" not in MANUAL.read_text()},
    }
    assert {part: names for part, names in missing.items() if names} == {}


@pytest.mark.parametrize("row", ops.core_ops(), ids=lambda row: row["op"])
def test_the_listed_operands_and_attributes_are_those_of_real_nodes(row):
    _, case = Plan(0, [row["op"]], "small").draw(0)
    node = next(x for x in case.graph.nodes if x.op == row["op"])
    assert node.attrs.keys() == set(row["attributes"])
    if not any(name.endswith("...") for name in row["operands"]):
        for name, operand in zip(row["operands"], node.inputs, strict=True):
            assert operand is not None or name.endswith("?")
