"""Tensor data, in kinds that each expose a different sort of fault."""

import functools
import math
import re
from collections.abc import Callable

import numpy as np

from texeltwin.reference.dtypes import FLOATS, Array, Shape, narrow
from texeltwin.shaders import BUILT_IN

Random = np.random.Generator
_SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 2.0, 3.0, -3.0])


def _signs(rng: Random, count: int) -> Array:
    return np.where(rng.random(count) < 0.5, -1.0, 1.0)


@functools.cache
def _thresholds() -> Array:
    """The numbers that our shaders compare with. A branch is most often wrong at its very edge."""
    text = (BUILT_IN / "float_math.glsl").read_text()
    return np.unique(np.array(re.findall(r"[<>]=? -?(\d+[.e][-\de]+)", text), float))


def _special(rng: Random, count: int, share: float) -> Array:
    picked = _SPECIAL[rng.integers(len(_SPECIAL), size=count)]
    return np.where(rng.random(count) < share, picked, 2 * rng.standard_normal(count))


# Each takes a random generator, a count and the dtype's largest exponent. The simplest is first.
_FLOAT_KINDS: dict[str, Callable[[Random, int, int], Array]] = {
    # Sums and products of these are exact in any order, so indexing is tested bit for bit.
    "whole": lambda rng, n, top: rng.integers(-6, 7, n),
    "signed": lambda rng, n, top: 2 * rng.standard_normal(n),
    "unit": lambda rng, n, top: rng.uniform(-1, 1, n),
    "positive": lambda rng, n, top: np.exp(rng.uniform(-3, 3, n)),
    "wide": lambda rng, n, top: _signs(rng, n) * np.exp2(rng.uniform(-10, 8, n)),
    "any exponent": lambda rng, n, top: _signs(rng, n) * np.exp2(rng.uniform(-top, top, n)),
    "huge": lambda rng, n, top: _signs(rng, n) * np.exp2(top - rng.exponential(top / 8, n)),
    "tiny": lambda rng, n, top: _signs(rng, n) * np.exp2(rng.exponential(top / 8, n) - top),
    "far below zero": lambda rng, n, top: rng.standard_normal(n) - 10.0 ** rng.integers(2, 5),
    "ties": lambda rng, n, top: rng.integers(-3, 4, n) / 2,
    "a few special": lambda rng, n, top: _special(rng, n, min(0.3, 6 / (n + 1))),
    "special": lambda rng, n, top: _special(rng, n, 0.8),
}
KINDS = tuple(_FLOAT_KINDS)
# A kind that mixes all the others element by element, with edge values for elementwise functions.
MIXTURE = "mixture"
# A kind in which most elements are minus infinity, as after a mask.
MASKED = "masked"
# Mixing is slow, so a larger tensor repeats this many elements.
_MIXED = 8192
_INGREDIENTS: tuple[Callable[[Random, int, int], Array], ...] = (
    *_FLOAT_KINDS.values(),
    lambda rng, n, top: _signs(rng, n) * (1 + _signs(rng, n) * np.exp2(rng.uniform(-24, 0, n))),
    lambda rng, n, top: _signs(rng, n) * rng.choice(_thresholds(), n),
    lambda rng, n, top: rng.uniform(-1.25 * top, 1.25 * top, n),
    lambda rng, n, top: _signs(rng, n) * np.exp2(rng.uniform(0, 32, n)),
)


def _integers(kind: str, rng: Random, count: int, dtype: str) -> Array:
    limits = np.iinfo(dtype)
    if kind in ("huge", "any exponent", "wide"):
        full = rng.integers(limits.min, limits.max, count, endpoint=True)
        return full if kind == "huge" else full >> rng.integers(limits.bits, size=count)
    if "special" in kind:
        return np.array([limits.min, limits.max, -1, 0, 1, 2, limits.min + 1])[
            rng.integers(7, size=count)
        ]
    low, high = {"positive": (1, 20), "ties": (-1, 2), "far below zero": (-128, -100)}.get(
        kind, (-9, 10)
    )
    return rng.integers(low, high, count)


def fill(kind: str, rng: Random, shape: Shape, dtype: str) -> Array:
    count = math.prod(shape)
    if kind == MIXTURE and count > _MIXED:
        values = rng.choice(fill(kind, rng, (_MIXED,), dtype), count)
    elif kind == MIXTURE and dtype != "bool":
        if dtype in FLOATS:
            parts = [make(rng, count, np.finfo(dtype).maxexp) for make in _INGREDIENTS]
        else:
            parts = [_integers(name, rng, count, dtype) for name in ("whole", "wide", "special")]
        values = np.choose(rng.integers(len(parts), size=count), parts)
    elif kind == MASKED and dtype in FLOATS:
        values = np.where(rng.random(count) < 0.85, -np.inf, rng.standard_normal(count))
    elif dtype in FLOATS:
        values = _FLOAT_KINDS[kind](rng, count, np.finfo(dtype).maxexp)
    elif dtype == "bool":
        values = rng.random(count) < {"positive": 0.97, "far below zero": 0.03}.get(kind, 0.5)
    else:
        values = _integers(kind, rng, count, dtype)
    return narrow(values, dtype).reshape(shape)
