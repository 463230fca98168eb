import math
from typing import Any

from texeltwin.fuzz.generate.draft import Draft, Value, generates
from texeltwin.reference.layout import MAX_RANK
from texeltwin.reference.ops.movement import sliced

HAS_DIMS = range(1, MAX_RANK + 1)


def any_dim(draft: Draft, x: Value) -> int:
    return x.rank - 1 - draft.integer(0, x.rank - 1)


def some_dims(draft: Draft, x: Value) -> tuple[int, ...]:
    if not x.rank or draft.chance(2):
        return ()
    first = any_dim(draft, x)
    return tuple(dim for dim in range(x.rank) if dim == first or draft.chance(25))


@generates("clone")
def clone(draft: Draft, op: str, dtype: str) -> Value:
    return draft.node(op, draft.tensor(dtype))


@generates("reshape", weight=4)
def reshape(draft: Draft, op: str, dtype: str) -> Value:
    """Regroup the factors that the element count has in every scenario, with -1 for the rest."""
    x = draft.tensor(dtype, least=1)
    counts = [math.prod(sizes) for sizes in zip(*x.dims)] or [1]
    shared, shape = math.gcd(*counts), []
    for _ in range(draft.pick((1, 0, 2, 3, 1, 2, 3, 1, 2, 4, 4, 5, 6, 7))):
        shape.append(draft.pick([n for n in range(1, min(shared, 64) + 1) if shared % n == 0]))
        shared //= shape[-1]
    shape.insert(draft.integer(0, len(shape)), -1)
    return draft.view(op, x, shape=tuple(shape))


@generates("permute", weight=4)
def permute(draft: Draft, op: str, dtype: str) -> Value:
    x = draft.tensor(dtype)
    return draft.view(op, x, dims=tuple(draft.shuffled(range(x.rank))))


@generates("unsqueeze")
def unsqueeze(draft: Draft, op: str, dtype: str) -> Value:
    x = draft.tensor(dtype, range(MAX_RANK))
    return draft.view(op, x, dim=draft.integer(0, x.rank))


@generates("select")
def select(draft: Draft, op: str, dtype: str) -> Value:
    x = draft.tensor(dtype, HAS_DIMS, least=1)
    dim = any_dim(draft, x)
    index = draft.integer(0, x.least[dim] - 1)
    moving = tuple(min(index + 1, size - 1) for size in x.dims[dim])
    return draft.view(
        op,
        x,
        dim=dim,
        index=draft.pick((index, -1 - index)) if draft.chance(75) else draft.symbol(moving),
    )


@generates("expand")
def expand(draft: Draft, op: str, dtype: str) -> Value:
    x = draft.tensor(dtype)
    ones = [dim for dim, size in enumerate(x.dims) if set(size) == {1}]
    size = draft.symbol(draft.size(5))
    shape: list[Any] = [-1] * x.rank
    if ones and draft.chance(80):
        shape[draft.pick(ones)] = size
    elif x.rank < MAX_RANK:
        shape.insert(0, size)
    return draft.view(op, x, shape=tuple(shape))


def _window(draft: Draft, x: Value, symbolic: bool) -> dict[str, Any]:
    dim = any_dim(draft, x)
    size = x.dims[dim]
    start = draft.integer(0, max(min(size) - 1, 0))
    step = draft.pick((1, 1, 1, 2, 3, 4))
    if symbolic and draft.chance(25):
        return {
            "dim": dim,
            "start": start,
            "end": draft.symbol(tuple(max(n - 1, start + 1) for n in size)),
            "step": step,
        }
    if draft.chance(15):
        return {"dim": dim, "start": -1 - start, "end": None, "step": step}
    end = draft.pick(
        (
            None,
            start + draft.integer(1, size[0] + 1),
            2**63 - 1,
            -1 if min(size) > start + 1 else None,
        )
    )
    return {"dim": dim, "start": start, "end": end, "step": step}


@generates("slice", weight=4)
def slice_(draft: Draft, op: str, dtype: str) -> Value:
    x = draft.tensor(dtype, HAS_DIMS)
    return draft.view(op, x, **_window(draft, x, symbolic=True))


@generates("slice_scatter", weight=2)
def slice_scatter(draft: Draft, op: str, dtype: str) -> Value:
    x = draft.tensor(dtype, HAS_DIMS)
    window = _window(draft, x, symbolic=False)
    dim, ends = window["dim"], (window["start"], window["end"], window["step"])
    dims = list(x.dims)
    dims[dim] = tuple(len(sliced(size, *ends)) for size in dims[dim])
    return draft.node(op, x, draft.shaped(dims, dtype), **window)


@generates("flip", weight=2)
def flip(draft: Draft, op: str, dtype: str) -> Value:
    x = draft.tensor(dtype)
    return draft.view(op, x, dims=some_dims(draft, x))


@generates("unfold")
def unfold(draft: Draft, op: str, dtype: str) -> Value:
    x = draft.tensor(dtype, range(1, MAX_RANK), least=1)
    dim = any_dim(draft, x)
    return draft.view(
        op, x, dim=dim, size=draft.integer(1, min(x.least[dim], 5)), step=draft.integer(1, 4)
    )


@generates("cat", weight=4)
def cat(draft: Draft, op: str, dtype: str) -> Value:
    x = draft.tensor(dtype, HAS_DIMS)
    dim, pieces = any_dim(draft, x), [x]
    across = x.numel // max(x.dims[dim][0], 1)
    for _ in range(draft.pick((1, 1, 2, 3, 4, 6, 0))):
        dims = [
            *x.dims[:dim],
            draft.size(max(600 // max(across, 1), 1) if across > 60 else 9),
            *x.dims[dim + 1 :],
        ]
        pieces.insert(
            draft.integer(0, len(pieces)),
            draft.source(dims, dtype, constant=30) if draft.chance(80) else x,
        )
    return draft.node(op, *pieces, dim=dim)


@generates("constant_pad_nd", weight=2)
def constant_pad_nd(draft: Draft, op: str, dtype: str) -> Value:
    x = draft.tensor(dtype)
    before, after = [0] * x.rank, [0] * x.rank
    for dim in some_dims(draft, x)[-2:]:
        before[dim] = max(draft.pick((0, 1, 2, 4, -1, -2)), -x.least[dim])
        after[dim] = max(draft.pick((1, 0, 3, -1)), -x.least[dim] - min(before[dim], 0))
    return draft.node(op, x, draft.number(dtype), before=tuple(before), after=tuple(after))
