from typing import Any

from texeltwin.fuzz.generate.data import Random
from texeltwin.fuzz.generate.draft import Draft, Value, generates
from texeltwin.reference.dtypes import Array, Shape
from texeltwin.reference.ops.sampling import GRID_MODES, GRID_PADDINGS


@generates("upsample_nearest2d", "upsample_bilinear2d", weight=2, family="upsample")
def upsample(draft: Draft, op: str, dtype: str) -> Value:
    x = draft.tensor(dtype, (3, 4), least=1)
    size: list[Any] = []
    scales = []
    is_sized = draft.chance(40)  # As `interpolate` is given sizes or factors, and never both.
    for own in x.dims[-2:]:
        # The last two may give the same size or twice it, which PyTorch treats apart.
        scale = draft.pick((None, 2.0, None, 1.5, 0.7 if min(own) > 1 else None, None, 1.1, 2.1))
        scale = None if is_sized else scale
        scales.append(scale)
        # A size of 1 is a case of its own, since aligning corners divides by the size less one.
        fixed = 1 if draft.chance(25) else draft.integer(1, min(2 * own[0] + 1, 20))
        size.append(draft.symbol(tuple(int(n * scale) for n in own)) if scale else fixed)
    attrs = {"align_corners": draft.chance(50)} if op == "upsample_bilinear2d" else {}
    return draft.node(op, x, size=tuple(size), scales=tuple(scales), **attrs)


@generates("grid_sampler_2d", weight=3)
def grid_sampler_2d(draft: Draft, op: str, dtype: str) -> Value:
    x = draft.tensor(dtype, (4,), least=1)
    reach = draft.pick((1.0, 1.3, 4.0))

    def points(rng: Random, shape: Shape, _: int) -> Array:
        return rng.uniform(-reach, reach, shape).astype(dtype)

    most = 6 if x.dims[0][0] * x.dims[1][0] < 60 else 2
    grid = draft.source(
        [x.dims[0], draft.size(most), draft.size(most), *draft.fixed(2)], dtype, points, 20
    )
    mode, padding = draft.pick(GRID_MODES), draft.pick(GRID_PADDINGS)
    return draft.node(op, x, grid, mode=mode, padding=padding, align_corners=draft.chance(50))
