"""Where each element of a tensor lies in a buffer or a texture.

Sizes, strides, dim orders and indices are in PyTorch order. `packed_dim`, `axis_map` and
`logical_limits` count from the last dim: 0 is the width, 1 the height and 2 the channels.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from texeltwin.reference.dtypes import Array, Shape
from texeltwin.reference.errors import Error, require

STORAGES = ("buffer", "texture_3d", "texture_2d")
PACKED_DIMS = ("width", "height", "channels")
DEFAULT_AXIS_MAP = (0, 1, 2, 2)
MAX_RANK = 8
MAX_TEXTURE_RANK = 4


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int = 4) -> int:
    return ceil_div(size, step) * step


def _integers(name: str, values: Sequence[int]) -> Shape:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise Error(f"{name} must be a sequence of integers, not {values!r}") from None


@dataclass(frozen=True)
class Layout:
    """An immutable description of a stored tensor.

    `axis_map[:3]` are the texture axes of the width, height and channels; `axis_map[3]` is the
    one of those three dims along which batches are laid end to end. `dim_order` runs from the
    slowest dim of a buffer to the fastest, and by default only moves the packed dim last.
    """

    sizes: Shape
    packed_dim: int = 2
    storage: str = "texture_3d"
    axis_map: Shape = DEFAULT_AXIS_MAP
    dim_order: Shape = ()
    # The extents of the allocation. Views inherit them, so that a shrunk layout can grow back.
    capacity: Shape = field(default=(), compare=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("sizes", "axis_map", "dim_order"):
            object.__setattr__(self, name, _integers(name, getattr(self, name)))
        self._check()
        if not self.dim_order:
            packed = len(self.sizes) - 1 - self.packed_dim
            order = sorted(range(max(len(self.sizes), 1)), key=lambda dim: dim == packed)
            object.__setattr__(self, "dim_order", tuple(order))
        if not self.capacity:
            object.__setattr__(self, "capacity", self.extents)
        elif not self.fits(self.capacity):
            raise Error(
                f"sizes {self.sizes} need a {self.storage} of {self.extents}, "
                f"but the one allocated is {self.capacity}"
            )

    def _check(self) -> None:
        rank = len(self.sizes)
        if self.storage not in STORAGES:
            raise Error(f"storage must be one of {', '.join(STORAGES)}, not {self.storage!r}")
        max_rank = MAX_TEXTURE_RANK if self.is_texture else MAX_RANK
        if rank > max_rank:
            raise Error(f"a {self.storage} holds rank {max_rank} at most, not sizes {self.sizes}")
        if min(self.sizes, default=0) < 0:
            raise Error(f"sizes must not be negative: {self.sizes}")
        # Transposing a buffer can carry its packed dim past the channels.
        if self.packed_dim not in range(3 if self.is_texture else max(rank, 3)):
            raise Error(
                f"packed_dim must be 0 (width), 1 (height) or 2 (channels), not {self.packed_dim!r}"
            )
        if sorted(self.axis_map[:3]) != [0, 1, 2] or self.axis_map[3:] not in ((0,), (1,), (2,)):
            raise Error(f"axis_map must permute 0, 1, 2 and end in one of them: {self.axis_map}")
        if self.dim_order and sorted(self.dim_order) != list(range(max(rank, 1))):
            raise Error(f"dim_order {self.dim_order} is not an order of {rank} dims")
        if self.storage == "texture_2d" and self.image_extents[2] > 1:
            raise Error(f"sizes {self.sizes} need depth {self.image_extents[2]}: use texture_3d")

    @property
    def is_texture(self) -> bool:
        return self.storage != "buffer"

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @cached_property
    def strides(self) -> Shape:
        sizes = self.sizes or (1,)
        strides = [0] * len(sizes)
        step = 1
        for dim in reversed(self.dim_order):
            strides[dim] = step
            step *= max(sizes[dim], 1)
        return tuple(strides)

    @property
    def unsqueezed_strides(self) -> Shape:
        """The strides, with dims added in front up to a multiple of four."""
        return (self.numel,) * (-len(self.strides) % 4) + self.strides

    @cached_property
    def _unsqueezed_sizes(self) -> Shape:
        sizes = self.sizes or (1,)
        return (1,) * (-len(sizes) % 4) + sizes

    @cached_property
    def padded_sizes(self) -> Shape:
        """The sizes, with both the rank and the packed dim raised to a multiple of four."""
        sizes = list(self._unsqueezed_sizes)
        sizes[-1 - self.packed_dim] = round_up(sizes[-1 - self.packed_dim])
        return tuple(sizes)

    @property
    def padded_numel(self) -> int:
        return math.prod(self.padded_sizes)

    @property
    def staging_numel(self) -> int:
        """The elements in a staging buffer, as ExecuTorch sizes it."""
        return self.padded_numel if self.is_texture else self.numel

    @cached_property
    def logical_limits(self) -> Shape:
        """The number of texels along the width, height and channels."""
        if len(self.sizes) > MAX_TEXTURE_RANK:
            raise Error(f"sizes {self.sizes} have no texture form: the rank is above 4")
        *limits, batches = reversed(self.padded_sizes)
        limits[self.axis_map[3]] *= batches
        limits[self.packed_dim] //= 4
        return tuple(limits)

    @cached_property
    def image_extents(self) -> Shape:
        """The number of texels along x, y and z."""
        return tuple(self.logical_limits[self.axis_map.index(axis)] for axis in range(3))

    @property
    def extents(self) -> Shape:
        """The memory that these sizes occupy: texels along each axis, or a buffer's elements."""
        return self.image_extents if self.is_texture else (self.numel,)

    @property
    def hashed_layout(self) -> int:
        """The axis map and the packed dim, four bits each."""
        return sum(item << 4 * i for i, item in enumerate((*self.axis_map, self.packed_dim)))

    def fits(self, capacity: Shape) -> bool:
        return all(map(operator.le, self.extents, capacity))

    def resize(self, sizes: Sequence[int]) -> "Layout":
        """The layout with other sizes of the same rank, in the same allocation."""
        if len(sizes) != len(self.sizes):
            raise Error(f"a resize keeps the rank: {self.sizes} cannot become {tuple(sizes)}")
        return replace(self, sizes=tuple(sizes))

    def reconfigure(self, sizes: Sequence[int], dim_order: Sequence[int]) -> "Layout":
        """The same buffer, read with other sizes in another dim order."""
        require(not self.is_texture, "only a buffer can be reconfigured")
        packed_dim = len(dim_order) - 1 - dim_order[-1] if dim_order else 0
        return replace(self, sizes=tuple(sizes), dim_order=tuple(dim_order), packed_dim=packed_dim)

    def transpose(self, dim0: int, dim1: int) -> "Layout":
        """The same memory, with two dims trading places."""
        rank = len(self.sizes)
        if not (-rank <= dim0 < rank and -rank <= dim1 < rank):
            raise Error(f"cannot transpose dims {dim0} and {dim1} of sizes {self.sizes}")
        dims = {dim0 % rank: dim1 % rank, dim1 % rank: dim0 % rank}
        whcn = {rank - 1 - old: rank - 1 - new for old, new in dims.items() if old != new}
        sizes = tuple(self.sizes[dims.get(dim, dim)] for dim in range(rank))
        packed_dim = whcn.get(self.packed_dim, self.packed_dim)
        if not self.is_texture:
            order = tuple(dims.get(dim, dim) for dim in self.dim_order)
            return replace(self, sizes=sizes, packed_dim=packed_dim, dim_order=order)
        require(3 not in whcn, "the batch dim of a texture cannot be transposed")
        axes = [self.axis_map[whcn.get(dim, dim)] for dim in range(3)]
        concat_dim = whcn.get(self.axis_map[3], self.axis_map[3])
        return replace(
            self, sizes=sizes, packed_dim=packed_dim, axis_map=(*axes, concat_dim), dim_order=()
        )

    def position(self, index: Sequence[int]) -> Shape:
        """Where an element is: (x, y, z, lane) in a texture, or (offset,) in a buffer."""
        if len(index) != len(self.sizes) or not all(0 <= i < n for i, n in zip(index, self.sizes)):
            raise Error(f"index {tuple(index)} is outside sizes {self.sizes}")
        if not self.is_texture:
            return (sum(map(operator.mul, index, self.strides)),)
        *whc, batch = *reversed(index), *[0] * (4 - len(index))
        whc[self.axis_map[3]] += batch * self.padded_sizes[3 - self.axis_map[3]]
        whc[self.packed_dim], lane = divmod(whc[self.packed_dim], 4)
        return (*(whc[self.axis_map.index(axis)] for axis in range(3)), lane)

    def index_at(self, position: Sequence[int]) -> Shape | None:
        """The inverse of `position`. A padding lane gives None."""
        limits = (*self.extents, 4) if self.is_texture else self.extents
        if len(position) != len(limits) or not all(0 <= i < n for i, n in zip(position, limits)):
            raise Error(f"position {tuple(position)} is outside the {self.storage} of {limits}")
        if not self.is_texture:
            return tuple(position[0] // step % n for step, n in zip(self.strides, self.sizes))
        whc = [position[axis] for axis in self.axis_map[:3]]
        whc[self.packed_dim] = whc[self.packed_dim] * 4 + position[3]
        concat_dim = self.axis_map[3]
        batch, whc[concat_dim] = divmod(whc[concat_dim], self.padded_sizes[3 - concat_dim])
        index = (batch, *reversed(whc))
        if any(map(operator.ge, index, self._unsqueezed_sizes)):
            return None
        return index[4 - len(self.sizes) :]

    def pack(self, array: Array) -> Array:
        """The stored form: [z, y, x, lane] with zero padding, or a flat buffer."""
        array = np.asarray(array)
        if array.shape != self.sizes:
            raise Error(f"cannot pack an array of shape {array.shape} as sizes {self.sizes}")
        if not self.is_texture:
            return np.atleast_1d(array).transpose(self.dim_order).flatten()
        padded = np.zeros(self.padded_sizes, array.dtype)
        padded[tuple(map(slice, self._unsqueezed_sizes))] = array
        split, order = self._texel_axes
        return padded.reshape(split).transpose(order).reshape(*self.image_extents[::-1], 4)

    def unpack(self, texels: Array) -> Array:
        """The inverse of `pack`."""
        texels = np.asarray(texels)
        expected = (*self.image_extents[::-1], 4) if self.is_texture else self.extents
        if texels.shape != expected:
            raise Error(f"sizes {self.sizes} are stored as {expected}, not as {texels.shape}")
        split, order = self._texel_axes if self.is_texture else (self.sizes or (1,), self.dim_order)
        inverse = sorted(range(len(order)), key=order.__getitem__)
        array = texels.reshape([split[axis] for axis in order]).transpose(inverse)
        if self.is_texture:
            array = array.reshape(self.padded_sizes)[tuple(map(slice, self._unsqueezed_sizes))]
        return array.reshape(self.sizes).copy()

    @cached_property
    def _texel_axes(self) -> tuple[Shape, Shape]:
        """The padded sizes with the lanes split off, and the order in which a texture has them."""
        names = ["batch", "channels", "height", "width"]
        split = list(self.padded_sizes)
        packed = 3 - self.packed_dim
        split[packed : packed + 1] = split[packed] // 4, 4
        names.insert(packed + 1, "lane")
        stored = [PACKED_DIMS[self.axis_map.index(axis)] for axis in (2, 1, 0)]
        stored.insert(stored.index(PACKED_DIMS[self.axis_map[3]]), "batch")
        return tuple(split), tuple(map(names.index, [*stored, "lane"]))
