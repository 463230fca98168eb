"""Generates small, awkward PyTorch programs as source text, one for each seed."""

import math
import random
import string
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

_HEAD = """\
class Generated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.arange(3.0))
        self.last = torch.ones(3)

    def forward(self, x):
        h, w = x.shape
        v0 = x + 1
"""
# In these, {a} and {b} are tensors, {d} a dim, {k} a small number, {n} an integer of either sign
# that follows from the shape, and {new} is the next tensor.
VIEWS = (
    *("{a}.transpose(0, -1)", "{a}.unsqueeze({d})", "{a}.squeeze({d})", "{a}.select({d}, -1)"),
    *("{a}[1:]", "{a}[..., :-1]", "{a}[..., ::2]", "{a}[:{k}]", "{a}[-{k}:]", "{a}[0]"),
    *("{a}.reshape(-1)", "{a}.view(-1)", "{a}.flatten()", "{a}.contiguous()", "{a}.float()"),
    *("{a}.detach()", "{a}.diagonal()", "{a}.narrow({d}, -1, 1)", "{a}.movedim(0, -1)"),
    *("{a}.type_as({b})", "torch.atleast_2d({a})", "torch.einsum('ij->ji', {a})"),
    *("F.dropout({a}, 0.5, False)", "F.alpha_dropout({a}, 0.5, False)", "{a}.chunk(2, {d})[0]"),
    *("{a}.tensor_split(2, {d})[1]", "{a}.split([1, {a}.shape[0] - 1])[1]", "{a}.mT"),
)
VALUES = (
    *("{a} * 2", "{a}.sin()", "{a} + {b}", "{a}.clone()", "{a}.flip({d})", "{a}.cumsum({d})"),
    *("{a}.sum({d}, keepdim=True)", "torch.cat([{a}, {a} * 3], {d})", "{a}.roll({k}, {d})"),
    *("torch.min({a}, {a}.sin())", "{a}.tril()", "F.softshrink({a})", "{a} - {a}.mean()"),
)
WRITES = (
    *("{a}.add_(1)", "{a}.mul_(-2)", "{a}.relu_()", "{a}.clamp_(-0.5, 0.5)", "{a}.fill_({k})"),
    *("{a}[0] = {k}", "{a}[..., -1] += 1", "{a}[{a} > 1] = -1", "{a}.copy_({a}.flip({d}))"),
    *("{a} -= {b}.sum()", "{a}[1:] = {a}[:-1].clone()", "torch.neg({a}.clone(), out={a})"),
    *("{a}.masked_fill_({a} < 0, 2)", "{a}[..., ::2].zero_()"),
)
ARITHMETIC = (
    *("{new} = {a} + ({n})", "{new} = {a} * ({n})", "{new} = {a}[{n}:]", "{new} = {a}[..., :{n}]"),
    *("{new} = {a} * (({n}) / 4)", "{new} = {a} * w**-0.5", "{new} = {a}.new_ones(abs({n}) + 2)"),
    *("{new} = F.pad({a}, (0, -w % 4))", "{new} = {a}.tril({n})", "{a}.add_({n})"),
    *("{new} = {a} + torch.arange({n}, 40).sum()", "{new} = {a}.roll({n}, {d})"),
)
INTEGERS = (
    *("h - w", "w - {k}", "{k} - h", "(h - w) // {k}", "(h - w) % {k}", "h % -{k}", "h // -{k}"),
    *("-w // 2 // -{k}", "torch.sym_int((h - w) / {k})", "math.ceil((w - h) / {k})"),
    *("math.floor(-h * 0.3)", "round(w / 2) - {k}", "torch.sym_int(h**0.5)", "(h - w) * ({k} - w)"),
    *("torch.sym_max(h - w, -1)", "torch.sym_min(h, {k}) - 2", "(h - w) ** 2 % 5"),
)
CONDITIONS = (
    *("h > 1", "w == 1", "h == 0", "x.numel() > 0", "h != 2", "w % 4", "h - w > 0", "h != w"),
    *("h / (w + 1) > 1.5", "h != 2 * w", "h * w > 12", "{n} < 0", "int((h - w) / 3) == 0"),
    "h > 1 or w > 4",
)
SCALES = (0.5, 0.7, 1.0, 1.1, 1.5, 2, 2.1, 2.5, 3, 1.01, 17.3)
RESIZES = (
    "F.interpolate({a}[None, None], scale_factor={s}, mode='nearest')[0, 0]",
    "F.interpolate({a}[None, None], scale_factor={s}, mode='nearest-exact')[0, 0]",
    "F.interpolate({a}[None, None], scale_factor=({s}, {t}))[0, 0]",
    "F.interpolate({a}[None, None], scale_factor=({s}, {t}), mode='bilinear')[0, 0]",
    "F.interpolate({a}[None, None], scale_factor={s}, mode='bilinear', align_corners=True)[0, 0]",
    "F.interpolate({a}[None, None], scale_factor={s}, mode='bicubic')[0, 0]",
    "F.interpolate({a}[None, None], scale_factor={s}, recompute_scale_factor=True)[0, 0]",
    "F.interpolate({a}[None, None, None], scale_factor=(1, {s}, {t}))[0, 0, 0]",
    "F.interpolate({a}[None, None, None], scale_factor=(1, {s}, {t}), mode='trilinear')[0, 0, 0]",
    "F.interpolate({a}[None], scale_factor={s})[0]",
    "F.interpolate({a}[None], scale_factor={s}, mode='linear')[0]",
    "F.interpolate({a}[None], size=h + {k}, mode='nearest-exact')[0]",
)
STATE = (
    "self.total.add_({a}.sum()); {new} = self.total * 1",
    "self.total[1:] = self.total[:-1].clone(); self.total[0] = {a}.sum(); {new} = self.total * 1",
    "{new} = self.total * 1; self.total.view(1, 3).t().mul_({a}.sum().sin())",
)
ASSIGNMENTS = (
    "{new} = self.last * 1; self.last = self.last * 0.5 + {a}.sum()",
    "self.total.data = self.total + {a}.sum(); {new} = self.total * 1",
    "self.last, self.total = self.total + {a}.sum(), self.last; {new} = self.last - self.total",
)
_KINDS = {
    tuple(f"{{new}} = {x}" for x in VIEWS): 30,
    tuple(f"{{new}} = {x}" for x in VALUES): 12,
    WRITES: 25,
    ARITHMETIC: 20,
    tuple(f"{{new}} = {x}" for x in RESIZES): 6,
    STATE: 2,
    ASSIGNMENTS: 1,
    ("{new} = {a} * 2 if {c} else {a} - 3", "if {c}: {a}.neg_()"): 3,
}
_MAX_ELEMENTS = 100_000


def _module(source: str) -> torch.nn.Module:
    scope: dict[str, Any] = {"torch": torch, "F": functional, "math": math}
    exec(source, scope)
    module: torch.nn.Module = scope["Generated"]()
    return module


def _source(lines: list[str], count: int) -> str:
    results = "".join(f"v{i} * 1, " for i in range(count))
    return _HEAD + "".join(f"        {line}\n" for line in [*lines, f"return {results}"])


@dataclass(frozen=True)
class Program:
    seed: int
    source: str
    # The first is the example, and the largest.
    shapes: list[tuple[int, int]]
    dynamic_dims: tuple[int, ...]

    @property
    def assigns(self) -> bool:
        return self.source.count("self.last") > 1 or ".data" in self.source

    @property
    def has_small_sizes(self) -> bool:
        return min(map(min, self.shapes)) < 2

    def module(self) -> torch.nn.Module:
        return _module(self.source)

    def dynamic_shapes(self, dim: Any) -> Any:
        return [dict.fromkeys(self.dynamic_dims, dim)] if self.dynamic_dims else None

    def input(self, run: int) -> torch.Tensor:
        return torch.randn(self.shapes[run], generator=torch.Generator().manual_seed(run))

    def valid_runs(self) -> list[int]:
        return [run for run in range(len(self.shapes)) if _works(self.source, self.input(run))]


def _works(source: str, x: torch.Tensor) -> bool:
    try:
        return all(y.numel() <= _MAX_ELEMENTS for y in _module(source)(x))
    except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
        return False


def _filled(template: str, rng: random.Random, count: int) -> str:
    def value(field: str) -> object:
        if field in ("a", "b"):  # Mostly the latest, so that views of views are written.
            return f"v{rng.choice([count - 1, rng.randrange(count)])}"
        if field in ("n", "c"):
            return _filled(rng.choice(INTEGERS if field == "n" else CONDITIONS), rng, count)
        if field in ("s", "t"):
            return rng.choice(SCALES)
        return f"v{count}" if field == "new" else rng.choice((0, -1) if field == "d" else (2, 3))

    fields = dict.fromkeys(field for _, field, _, _ in string.Formatter().parse(template) if field)
    return template.format(**{field: value(field) for field in fields})


def _shapes(rng: random.Random, dynamic_dims: tuple[int, ...]) -> list[tuple[int, int]]:
    example = [rng.randint(7, 13), rng.randint(7, 13)]
    shapes = [example, *([*example] for _ in range(3))]
    for shape in shapes[1:]:
        for dim in dynamic_dims:
            shape[dim] = rng.randint(2, example[dim])
    if dynamic_dims and rng.random() < 0.3:
        shapes[2][rng.choice(dynamic_dims)] = rng.choice((0, 1, 1, 1))
    return [(height, width) for height, width in shapes]


def generate(seed: int) -> Program:
    """Statements are drawn one at a time, and kept if eager PyTorch runs them on the example."""
    rng = random.Random(seed)
    dynamic_dims = rng.choice([(), (0,), (1,), (0, 1), (0, 1)])
    shapes = _shapes(rng, dynamic_dims)
    lines: list[str] = []
    count, length = 1, rng.randint(2, 6)
    while len(lines) < length:
        template = rng.choice(rng.choices(list(_KINDS), list(_KINDS.values()))[0])
        line, made = _filled(template, rng, count), "{new}" in template
        if _works(_source([*lines, line], count + made), torch.ones(shapes[0])):
            lines, count = [*lines, line], count + made
    return Program(seed, _source(lines, count), shapes, dynamic_dims)
