"""Checks a user's layout function or raw dump against the reference (docs/testing-your-layout.md).

Shapes are tried in order of size and not drawn, so the first that fails is the smallest.
"""

import functools
import itertools
import math
import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from texeltwin.fuzz.checks.mismatch import Mismatch
from texeltwin.fuzz.verdicts.finding import Finding, Kind, place_of
from texeltwin.reference.dtypes import Array, Shape
from texeltwin.reference.errors import Error, require
from texeltwin.reference.layout import DEFAULT_AXIS_MAP, MAX_RANK, MAX_TEXTURE_RANK, Layout
from texeltwin.reference.prepack import CONV_METHODS, conv_packed_sizes, prepack_conv

AXIS_MAPS = tuple(
    (*axes, concat) for axes in itertools.permutations(range(3)) for concat in range(3)
)
# Every shape is tried that has sides up to _SIDE and up to _NUMEL elements.
_SIDE, _NUMEL = 9, 48
# Then these, cut to each rank. No two sides are equal, and each side in turn spans many texels.
_LARGER = ((3, 5, 6, 7), (2, 3, 5, 17), (2, 3, 18, 5), (2, 19, 3, 5), (13, 2, 3, 5))
_LARGER_WEIGHTS = tuple(itertools.product((3, 8, 10), (1, 6, 8, 12), (1, 3), (1, 2, 3)))
Function = Callable[..., Any]


@functools.cache
def _small(rank: int, numel: int = _NUMEL) -> list[Shape]:
    if not rank:
        return [()]
    sides = range(1, min(_SIDE, numel) + 1)
    return [(side, *rest) for side in sides for rest in _small(rank - 1, numel // side)]


def _by_size(shapes: Iterable[Shape]) -> list[Shape]:
    return sorted(set(shapes), key=lambda shape: (math.prod(shape), len(shape), shape))


def _shapes(ranks: Sequence[int]) -> list[Shape]:
    require(set(ranks) <= set(range(MAX_RANK + 1)), f"ranks must be from 0 to {MAX_RANK}")
    # There are too many small shapes of a high rank to try them all.
    small = (x for rank in ranks for x in _small(rank, _NUMEL if rank <= MAX_TEXTURE_RANK else 6))
    larger = ((1, 2, 1, 2, *x)[MAX_RANK - rank :] for rank in ranks for x in _LARGER)
    return _by_size([*small, *larger])


def _layouts(
    shapes: Iterable[Shape], storage: str, packed_dims: Sequence[int], axis_maps: Sequence[Shape]
) -> Iterator[Layout]:
    forms = [(packed, storage, tuple(axes)) for packed in packed_dims for axes in axis_maps]
    for form in forms:
        Layout((), *form)  # A bad argument is an error. A shape that it cannot hold is left out.
    for shape, form in itertools.product(shapes, forms):
        try:
            yield Layout(shape, *form)
        except Error:
            continue


def _numbered(shape: Shape) -> Array:
    """An array that counts from 1, so that a value tells which element it is and 0 is padding."""
    return np.arange(1, math.prod(shape) + 1, dtype=np.float32).reshape(shape)


def _layout_text(layout: Layout) -> str:
    text = f"Layout({layout.sizes}, packed_dim={layout.packed_dim}, storage={layout.storage!r}"
    if not layout.is_texture:
        return f"{text}, dim_order={layout.dim_order})"
    is_default = layout.axis_map == DEFAULT_AXIS_MAP
    return f"{text})" if is_default else f"{text}, axis_map={layout.axis_map})"


def _call(function: Function, subject: str, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        raise Mismatch(Finding(Kind.RAISED, f"{subject}: {error!r}")) from error


def _compare(
    got: Array, array: Array, pack: Function, subject: str, zero_padding: bool
) -> Finding | None:
    """Compare `got` with the packed array. It may be flat, or lack the axes of size 1."""
    expected, numbers = pack(array), pack(np.arange(1, array.size + 1).reshape(array.shape))
    if got.dtype.kind not in "biuf":
        return Finding(Kind.WRONG_SHAPE, f"{subject} is stored as numbers, not as {got!r:.60}")
    if got.squeeze().shape != expected.squeeze().shape and got.shape != (expected.size,):
        return Finding(
            Kind.WRONG_SHAPE, f"{subject} is stored as {expected.shape}, not {got.shape}"
        )
    got = got.reshape(expected.shape)
    differs = (got != expected) & ~(np.isnan(got) & np.isnan(expected))
    wrong = differs & ((numbers > 0) | zero_padding)
    if not wrong.any():
        return None

    def element(number: int) -> Shape:
        return tuple(map(int, np.unravel_index(number, array.shape)))

    at = tuple(map(int, np.argwhere(wrong)[0]))
    message = f"{subject}: {wrong.sum()} of {wrong.size} stored elements differ."
    message += "" if numbers[at] else " The first is padding."
    if len(sources := np.flatnonzero(array == got[at])) == 1:
        message += f" The first holds element {element(int(sources[0]))}."
    return Finding(
        Kind.WRONG_LAYOUT,
        message,
        index=element(numbers[at] - 1) if numbers[at] else None,
        **place_of((*at[2::-1], *at[3:])),
        got=got[at].item(),
        expected=expected[at].item(),
    )


def _check_pack(pack: Function, layout: Layout, zero_padding: bool) -> Finding | None:
    array, subject = _numbered(layout.sizes), _layout_text(layout)
    got = np.asarray(_call(pack, subject, array.copy(), layout))
    return _compare(got, array, layout.pack, subject, zero_padding)


def _check_unpack(unpack: Function, layout: Layout) -> Finding | None:
    array, subject = _numbered(layout.sizes), _layout_text(layout)
    got = np.asarray(_call(unpack, subject, layout.pack(array), layout))
    if got.shape != array.shape:
        return Finding(Kind.WRONG_SHAPE, f"{subject} was unpacked to shape {got.shape}")
    wrong = np.argwhere(got != array)
    if not len(wrong):
        return None
    at = tuple(map(int, wrong[0]))
    return Finding(
        Kind.WRONG_LAYOUT,
        f"{subject}: {len(wrong)} of {array.size} unpacked elements differ.",
        index=at,
        **place_of(layout.position(at)),
        got=got[at].item(),
        expected=array[at].item(),
    )


def _check_indexing(function: Function, layout: Layout, inverse: bool) -> Finding | None:
    subject = _layout_text(layout)
    for index in np.ndindex(layout.sizes):
        position = layout.position(index)
        given, expected = (position, index) if inverse else (index, position)
        got = tuple(np.ravel(_call(function, f"{subject} at {given}", given, layout)).tolist())
        if got != expected:
            message = f"{subject}: {given} gave {got}, not {expected}."
            return Finding(Kind.WRONG_LAYOUT, message, index=index, **place_of(position))
    return None


def _check_prepack(
    prepack: Function, method: str, groups: int, zero_padding: bool
) -> Iterator[Finding | None]:
    conv_packed_sizes((groups, 1, 1, 1), method, groups)  # Validates the arguments.
    reference = functools.partial(prepack_conv, method=method, groups=groups)
    for first, *rest in _by_size([*_small(4), *_LARGER_WEIGHTS]):
        shape = (first * groups, *rest)
        try:
            conv_packed_sizes(shape, method, groups)
        except Error:
            continue
        weight, subject = _numbered(shape), f"a {method} weight of shape {shape}"
        got = np.asarray(_call(prepack, subject, weight.copy()))
        yield _compare(got, weight, reference, subject, zero_padding)


def _read(dump: Any, dtype: np.dtype[Any]) -> Array:
    try:
        if isinstance(dump, str | Path) and Path(dump).suffix.lower() == ".npy":
            return np.asarray(np.load(dump))
        data = Path(dump).read_bytes() if isinstance(dump, str | Path) else dump
        raw = isinstance(data, bytes | bytearray | memoryview | mmap.mmap)
        return np.frombuffer(data, dtype) if raw else np.asarray(data)
    except (OSError, ValueError, EOFError) as error:
        raise Error(f"cannot read the dump as {dtype}: {error}") from None


def _packings(shape: Shape) -> Iterator[tuple[str, Function]]:
    """Every way that we know of to store this shape, the most usual first."""
    for axes in (DEFAULT_AXIS_MAP, *AXIS_MAPS):
        yield from (
            (_layout_text(x), x.pack) for x in _layouts([shape], "texture_3d", range(3), [axes])
        )
    for packed_dim in range(max(len(shape), 1)):
        layout = Layout(shape, packed_dim, "buffer")
        yield _layout_text(layout), layout.pack
    for method in CONV_METHODS:
        try:
            conv_packed_sizes(shape, method)
        except Error:
            continue
        yield f"prepack_conv(weight, {method!r})", functools.partial(prepack_conv, method=method)


def _check_dump(dump: Any, array: Array, layout: Layout | None, zero_padding: bool) -> list[str]:
    got = _read(dump, array.dtype)
    packings = dict(_packings(array.shape)) | (
        {_layout_text(layout): layout.pack} if layout else {}
    )
    matches = [x for x, pack in packings.items() if not _compare(got, array, pack, x, False)]
    if layout:
        finding = _compare(got, array, layout.pack, _layout_text(layout), zero_padding)
    else:
        message = f"a dump of shape {got.shape}, for an array of shape {array.shape}"
        finding = None if matches else Finding(Kind.WRONG_LAYOUT, message)
    if finding:
        more = f" and {len(matches) - 3} more" if len(matches) > 3 else ""
        named = f"{', '.join(matches[:3])}{more}" or "no known layout"
        raise Mismatch(finding, f"Padding aside, the dump matches {named}.")
    return matches


def check_layout(
    *,
    pack: Function | None = None,
    unpack: Function | None = None,
    position: Function | None = None,
    index: Function | None = None,
    prepack: Function | None = None,
    dump: Array | bytes | str | Path | None = None,
    array: Array | None = None,
    layout: Layout | None = None,
    storage: str = "texture_3d",
    packed_dims: Sequence[int] = (0, 1, 2),
    axis_maps: Sequence[Shape] = (DEFAULT_AXIS_MAP,),
    ranks: Sequence[int] = (1, 2, 3, 4),
    method: str = "sliding_window",
    groups: int = 1,
    zero_padding: bool = True,
) -> list[str]:
    """Raise Mismatch at the smallest shape on which a function differs from the reference.

    The functions are `pack(array, layout)`, `unpack(texels, layout)`, `position(index, layout)`,
    `index(position, layout)` and `prepack(weight)`. A `dump` is the raw memory of `array`, and must
    be in `layout` if that is given. The result names the layouts that the dump matches.
    """
    functions = [x for x in (pack, unpack, position, index, prepack) if x is not None]
    require(functions or dump is not None, "give pack, unpack, position, index, prepack or dump")
    require(
        all(map(callable, functions)), "pack, unpack, position, index and prepack are functions"
    )
    require((dump is None) == (array is None), "a dump and the array that it holds go together")

    def findings() -> Iterator[Finding | None]:
        if prepack:
            yield from _check_prepack(prepack, method, groups, zero_padding)
        if not (pack or unpack or position or index):
            return
        layouts = list(_layouts(_shapes(ranks), storage, packed_dims, axis_maps))
        require(layouts, f"no {storage} layout has these ranks, packed dims and axis maps")
        for x in layouts:
            yield _check_pack(pack, x, zero_padding) if pack else None
            yield _check_unpack(unpack, x) if unpack else None
            yield _check_indexing(position, x, inverse=False) if position else None
            yield _check_indexing(index, x, inverse=True) if index else None

    if finding := next(filter(None, findings()), None):
        raise Mismatch(finding)
    return [] if dump is None else _check_dump(dump, np.asarray(array), layout, zero_padding)
