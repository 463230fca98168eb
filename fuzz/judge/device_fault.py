"""Tells a fault of the device's images from one of a kernel, so that it is reported only once."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from texeltwin.fuzz.verdicts.error_map import bits_differ
from texeltwin.fuzz.verdicts.finding import FoundError, Kind
from texeltwin.reference.dtypes import Array, dtype_of, narrow
from texeltwin.reference.layout import Layout

# From a layout and its texels, to what the device makes of them in a plain copy between images.
Copy = Callable[[Layout, Array], Array]


def as_written(layout: Layout, values: Array, dtype: str) -> Array:
    """The texels of a right result. Its padding may hold anything, and NaN does the most harm."""
    texels = layout.pack(narrow(values, dtype))
    if texels.dtype.kind == "f":
        texels[~layout.pack(np.ones(layout.sizes, bool))] = np.nan
    return texels


def blame_device(
    error: FoundError, copy: Copy, layout: Layout, texels: Array, wrong: Array
) -> None:
    """Blame the device if a plain copy of the right `texels` spoils every `wrong` lane too."""
    if not (layout.is_texture and wrong.any()):
        return
    texels = texels.view(np.uint8) if texels.dtype == bool else texels
    if bits_differ(copy(layout, texels), texels)[wrong].all():
        error.finding = replace(
            error.finding,
            kind=Kind.DEVICE_FAULT,
            message="even a plain copy from one image to another changes these elements",
            op="",
            shader="",
            traits=(f"{dtype_of(texels)} textures",),
        )
