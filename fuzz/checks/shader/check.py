"""Checks a user's shader against a core op or their own function (docs/testing-your-shader.md)."""

import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from hypothesis import strategies as st

from texeltwin.accelerated.user_shader.reflection import reflect
from texeltwin.accelerated.user_shader.runner import load_spirv
from texeltwin.backends.registry import Target
from texeltwin.formats.case import Case
from texeltwin.fuzz.checks.mismatch import Mismatch
from texeltwin.fuzz.checks.shader.backend import CheckError, ShaderBackend, device_limits
from texeltwin.fuzz.checks.shader.binding import Binding
from texeltwin.fuzz.checks.shader.cases import Function, ShaderCases
from texeltwin.fuzz.child_process import ChildProcess
from texeltwin.fuzz.generate.data import KINDS
from texeltwin.fuzz.generate.seeded import CaseDrawer
from texeltwin.fuzz.generate.tiers import SIZES, Tier
from texeltwin.fuzz.judge import judge
from texeltwin.fuzz.reduce import passes
from texeltwin.fuzz.reduce.reducer import Reducer, same_cause
from texeltwin.fuzz.settings import Settings
from texeltwin.fuzz.verdicts.finding import Kind
from texeltwin.fuzz.verdicts.tally import Tally
from texeltwin.fuzz.verdicts.verdict import Failure, Verdict
from texeltwin.reference.dtypes import DTYPES, Array, Scalar, Shape, widen
from texeltwin.reference.errors import ShaderError, require
from texeltwin.reference.estimate import Estimate
from texeltwin.reference.layout import DEFAULT_AXIS_MAP
from texeltwin.reference.op import Meta, Op
from texeltwin.reference.ops import OPS

# A user's bound is asked to cover only ordinary numbers.
_ORDINARY_KINDS = ("whole", "signed", "unit", "ties")
_SMALL_SHARE = 0.8
_NEEDS_BOUND = "With no `bound`, only storing the result may round. Give one if the shader does."


def _as_op(op: str | Function, bound: Function | None, dtype: str) -> Op:
    if not callable(op):
        require(op in OPS, f"unknown op {op!r}: `texeltwin ops` lists them all")
        require(bound is None, f"{op} has a bound of its own")
        return OPS[op]

    def shape(*operands: Any, **attrs: Any) -> Meta:
        ones = (widen(np.ones(*x)) if isinstance(x, Meta) else x for x in operands)
        with np.errstate(all="ignore"):
            return Meta(np.shape(op(*ones, **attrs)), dtype)

    def error(result: Array, *operands: Estimate | None, **attrs: Any) -> Array:
        allowed = bound(result, *(x and x.value for x in operands), **attrs) if bound else 0.0
        return np.broadcast_to(np.abs(allowed), result.shape)

    name = f"your {getattr(op, '__name__', 'function')}"
    return Op(name, DTYPES, shape, lambda *x, **attrs: widen(op(*x, **attrs)), error)


def _search(
    cases: ShaderCases,
    child: ChildProcess,
    examples: int,
    sizes: str,
    seed: int,
    shrink_seconds: float,
) -> tuple[Tally, Failure | None]:
    backend = ShaderBackend(child, lambda case: cases.launch(case)[0])

    def run(case: Case) -> Verdict:
        try:
            return judge(case, backend)
        except CheckError as error:
            raise error.__cause__ or error from None

    drawer, rng, tally = CaseDrawer(build=cases.draw), random.Random(seed), Tally()
    for number in range(examples):
        # The large ones come last, so that a fault that a small one shows is found at once.
        tier = Tier(
            large=sizes == "large" or (sizes == "all" and number >= examples * _SMALL_SHARE)
        )
        # The user's own shapes may allow no large one.
        if not (drawn := drawer.fresh(rng, None, tier) or drawer.fresh(rng)):
            continue
        recipe, case = drawn
        verdict = run(case)
        tally += verdict.tally.in_tier(*recipe.tier)
        if failure := verdict.failure(case):
            reducer = Reducer(failure, same_cause(run))
            passes.redraw(reducer, shrink_seconds, drawer, recipe)
            return tally, reducer.failure
    require(tally.graphs, f"no valid case could be drawn: {cases.rejected}")
    require(tally.elements and not tally.is_empty, f"no element could be judged: {tally.summary}")
    return tally, None


def check_shader(
    path: str | Path,
    op: str | Function,
    *,
    output: str | Binding,
    inputs: Sequence[str | Binding | Scalar | None] = (),
    params: Function = lambda *layouts, **attrs: {},
    grid: Function | None = None,
    shapes: Function | st.SearchStrategy[Any] | None = None,
    ranks: Sequence[int] = (1, 2, 3, 4),
    attrs: Mapping[str, Any] | Function | None = None,
    bound: Function | None = None,
    data: Sequence[str] | Function | None = None,
    dtype: str = "float32",
    packed_dims: Sequence[int] = (0, 1, 2),
    axis_maps: Sequence[Shape] = (DEFAULT_AXIS_MAP,),
    workgroups: Sequence[Shape] = ((4, 4, 4), (8, 8, 1), (64, 1, 1), (1, 1, 1)),
    resize: bool = True,
    zero_padding: bool = False,
    include: Sequence[str | Path] = (),
    defines: Mapping[str, object] = {},
    examples: int = 200,
    sizes: str = "all",
    seed: int = 0,
    device: int | str | None = None,
    validate: bool = False,
    shrink_seconds: float = Settings.shrink_seconds,
    timeout: float = Settings.timeout,
) -> Tally:
    """Run a GLSL or SPIR-V compute shader on generated cases, and raise Mismatch if it is wrong.

    `output` and `inputs` name its tensors, the inputs in the order of the op's operands. `params`
    and `grid` take the output's Layout, the inputs' Layouts and the attributes. The first gives the
    uniforms, push constants and specialization constants by name, and the second the thread counts.
    """
    __tracebackhide__ = True  # For pytest.
    require(examples > 0, "examples must be at least 1")
    require(sizes in SIZES, f"sizes must be one of {', '.join(SIZES)}")
    require(not isinstance(inputs, str), "inputs must be a list of names")
    require(callable(params), "params must be a function of the output's and inputs' layouts")
    require(not isinstance(include, str | Path), "include must be a list of folders")
    spirv = load_spirv(Path(path), list(map(Path, include)), defines)
    try:
        interface = reflect(spirv)
    except ShaderError as error:
        raise ShaderError(f"{path}: {error}") from None
    result = output if isinstance(output, Binding) else Binding(output)
    exact, attrs = callable(op) and not bound, attrs or {}
    if data is None:
        data = ("whole",) if exact else _ORDINARY_KINDS if callable(op) else KINDS
    cases = ShaderCases(
        name=Path(path).name,
        spirv=spirv,
        interface=interface,
        op=_as_op(op, bound, result.dtype or dtype),
        output=result,
        operands=[Binding(x) if isinstance(x, str) else x for x in inputs],
        params=params,
        grid=grid,
        shapes=shapes,
        ranks=ranks,
        attrs=attrs,
        data=data,
        dtype=dtype,
        packed_dims=packed_dims,
        axis_maps=axis_maps,
        workgroups=workgroups,
        resize=resize,
        zero_padding=zero_padding,
    )
    with ChildProcess(Target(device=device, validate=validate), timeout) as child:
        cases.limits = child.call(device_limits)
        tally, failure = _search(cases, child, examples, sizes, seed, shrink_seconds)
    if not failure:
        return tally
    case, finding, _ = failure
    advice = _NEEDS_BOUND if exact and finding.kind == Kind.WRONG_VALUE else ""
    raise Mismatch(finding, cases.launch(case)[1], advice, case=case)
