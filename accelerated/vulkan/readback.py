"""Finds a tensor in the raw bytes that were copied out of a buffer or an image."""

import numpy as np

from texeltwin.accelerated.vulkan.commands import POISON
from texeltwin.accelerated.vulkan.memory import Image, Resource
from texeltwin.reference.dtypes import Array, Shape
from texeltwin.reference.layout import Layout


def read_back(
    resource: Resource, dtype: str, layout: Layout, raw: Array, poison: bool
) -> tuple[Array, Shape | None]:
    """The tensor's texels and, if the rest was poisoned, the first stray write into the rest."""
    # As bytes, so that a bool that is neither 0 nor 1 shows.
    dtype = "uint8" if dtype == "bool" else dtype
    raw = raw[: resource.nbytes]
    whole = raw.view(dtype)
    if isinstance(resource, Image):
        whole = whole.reshape(*resource.extents[::-1], 4)
    inside = whole[tuple(map(slice, layout.extents[::-1]))]
    memory = inside.copy()
    if not poison:
        return memory, None
    inside.view(np.uint8)[...] = POISON
    if raw.min() == POISON:
        return memory, None
    first = int(np.argmax(raw != POISON)) // whole.itemsize
    place = list(map(int, np.unravel_index(first, whole.shape)))
    return memory, (*place[2::-1], *place[3:])
