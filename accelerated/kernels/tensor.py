"""A tensor on the device: a resource, and strides into it.

Textures have strides too. An address holds a texel's coordinates as bit fields, with the lane in
the lowest two bits and the packed axis above them. So any view is a change of strides in either
storage, and one kernel serves both.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from texeltwin.accelerated.vulkan.memory import ITEM_SIZES, Buffer, Image, Resource
from texeltwin.reference.dtypes import Array, Scalar, Shape
from texeltwin.reference.errors import Error
from texeltwin.reference.layout import Layout, round_up
from texeltwin.reference.op import with_size

ADDRESS_BITS = 31


class Literal(NamedTuple):
    """In place of a resource: one number at every address, or None for an absent operand."""

    value: Scalar | None

    @property
    def storage(self) -> str:
        return "absent" if self.value is None else "literal"


@functools.lru_cache(4096)
def address_fields(extents: Shape, packed_axis: int) -> tuple[Shape, Shape]:
    """The shift and the mask of x, y and z in an address."""
    shifts, masks, used = [0] * 3, [0] * 3, 2
    for axis in sorted(range(3), key=lambda axis: axis != packed_axis):
        bits = (extents[axis] - 1).bit_length()
        shifts[axis], masks[axis] = used, (1 << bits) - 1
        used += bits
    return tuple(shifts), tuple(masks)


def addressable(extents: Shape) -> bool:
    return sum((extent - 1).bit_length() for extent in extents) + 2 < ADDRESS_BITS


def channels_last(rank: int) -> Shape:
    return (0, *range(2, rank), 1)


def contiguous_strides(sizes: Sequence[int]) -> Shape:
    strides, stride = [], 1
    for size in reversed(sizes):
        strides.append(stride)
        stride *= size or 1
    return tuple(reversed(strides))


@functools.lru_cache(4096)
def _dim_order(sizes: Shape, strides: Shape) -> Shape:
    moving = [abs(stride) if size > 1 else 0 for size, stride in zip(sizes, strides)]
    return tuple(sorted(range(len(moving)), key=lambda dim: -moving[dim] or -math.inf))


class Tensor(NamedTuple):
    """Sizes and strides are in PyTorch order. No method copies data."""

    resource: Resource | Literal
    dtype: str
    sizes: Shape = ()
    strides: Shape = ()
    offset: int = 0
    # For an image: the shifts and masks of `address_fields`.
    fields: tuple[Shape, Shape] = ((0, 0, 0), (0, 0, 0))
    # The highest address of the tensor that this is a view of, for the check of reads.
    last: int = -1

    @classmethod
    def of(cls, resource: Resource, dtype: str, layout: Layout, offset: int = 0) -> "Tensor":
        """A resource read in any layout that fits it: resized, transposed or reconfigured."""
        rank = len(layout.sizes)
        if isinstance(resource, Buffer):
            room = resource.nbytes // ITEM_SIZES[dtype] - offset
            if layout.is_texture or offset < 0 or layout.numel > room:
                raise Error(f"{layout} at offset {offset} does not fit its buffer")
            strides, last = layout.strides[:rank], offset + layout.numel - 1
            return cls(resource, dtype, layout.sizes, strides, offset, last=last)
        if layout.storage != resource.storage or offset or not layout.fits(resource.extents):
            raise Error(f"{layout} does not fit a {resource.storage} of {resource.extents}")
        fields = address_fields(resource.extents, layout.axis_map[layout.packed_dim])
        by_dim = [1 << fields[0][axis] for axis in layout.axis_map[:3]]
        by_dim[layout.packed_dim] = 1
        inner = layout.axis_map[3]
        length = layout.sizes[-1 - inner] if inner < rank else 1
        by_dim.append(by_dim[inner] * (round_up(length) if inner == layout.packed_dim else length))
        corner = sum(n - 1 << shift for n, shift in zip(layout.extents, fields[0])) + 3
        return cls(resource, dtype, layout.sizes, tuple(reversed(by_dim[:rank])), 0, fields, corner)

    @classmethod
    def contiguous(cls, buffer: Buffer, dtype: str, sizes: Shape) -> "Tensor":
        return cls(buffer, dtype, sizes, contiguous_strides(sizes), last=math.prod(sizes) - 1)

    @classmethod
    def literal(cls, value: Scalar | None, dtype: str) -> "Tensor":
        return cls(Literal(value), dtype)

    @classmethod
    def without_memory(cls, sizes: Shape, dtype: str) -> "Tensor":
        """Zeros, which is what a tensor of no elements is stored as."""
        return cls.literal(0, dtype).expand(sizes)

    @property
    def memory(self) -> Resource | None:
        resource = self.resource
        return None if isinstance(resource, Literal) else resource

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def is_texture(self) -> bool:
        return isinstance(self.resource, Image)

    @property
    def is_dense(self) -> bool:
        """Whether a tensor that can be written covers a run of addresses without gaps."""
        return sum((size - 1) * x for size, x in zip(self.sizes, self.strides)) == self.numel - 1

    @property
    def dim_order(self) -> Shape:
        """The dims from the largest stride to the least. Broadcast and single dims come first."""
        return _dim_order(self.sizes, self.strides)

    @property
    def lane_dim(self) -> int:
        """The dim along which to write four elements at once, from the end: -1 is the last.

        A texture is written in whole texels. Its packed dim may lie beyond its rank.
        """
        rank = len(self.sizes)
        if self.is_texture:
            return self.strides.index(1) - rank if 1 in self.strides else -1 - rank
        for dim in range(-1, -1 - rank, -1):
            if self.strides[dim] == 1 and self.sizes[dim] > 1:
                return dim
        return -1

    def mapped(self) -> Array:
        """A contiguous tensor in host-visible memory, as an array over the same bytes."""
        assert isinstance(self.resource, Buffer)
        return np.ndarray(self.sizes, self.dtype, self.resource.mapped)

    def strided(self, sizes: Sequence[int], strides: Sequence[int], skip: int = 0) -> "Tensor":
        resource, dtype, _, _, offset, fields, last = self
        return Tensor(resource, dtype, tuple(sizes), tuple(strides), offset + skip, fields, last)

    def permute(self, dims: Sequence[int]) -> "Tensor":
        return self.strided([self.sizes[d] for d in dims], [self.strides[d] for d in dims])

    def transpose(self) -> "Tensor":
        """A view with the last two dims swapped."""
        return self.permute([*range(len(self.sizes) - 2), -1, -2])

    def expand(self, sizes: Shape) -> "Tensor":
        if sizes == self.sizes:
            return self
        kept = [0 if size == 1 else stride for size, stride in zip(self.sizes, self.strides)]
        return self.strided(sizes, [0] * (len(sizes) - len(kept)) + kept)

    def along_channels(self, sizes: Shape) -> "Tensor":
        """A vector, or an absent one, broadcast to these sizes so that it lies along dim 1."""
        stride = self.strides[0] if self.sizes else 0
        return self.strided(sizes, [stride if dim == 1 else 0 for dim in range(len(sizes))])

    def unsqueeze(self, dim: int) -> "Tensor":
        sizes, strides = self.sizes, self.strides
        return self.strided((*sizes[:dim], 1, *sizes[dim:]), (*strides[:dim], 0, *strides[dim:]))

    def slice(self, dim: int, indices: range) -> "Tensor":
        stride = self.strides[dim]
        # A huge step is valid where it is never taken.
        step = indices.step if len(indices) > 1 else 1
        sizes, strides = (
            with_size(self.sizes, dim, len(indices)),
            with_size(self.strides, dim, stride * step),
        )
        return self.strided(sizes, strides, indices.start * stride if indices else 0)

    def split(self, dim: int, count: int) -> "Tensor":
        """A view with `dim` split in two, of which the outer has size `count`."""
        inner, stride = self.sizes[dim] // count, self.strides[dim]
        sizes = with_size(self.sizes, dim, count, inner)
        return self.strided(sizes, with_size(self.strides, dim, stride * inner, stride))

    def reshape(self, sizes: Shape) -> "Tensor | None":
        """A view with these sizes, or None if no strides can give one."""
        if 0 in sizes:
            return self.strided(sizes, [0] * len(sizes))
        runs: list[tuple[int, int]] = []  # Evenly spaced elements: how many, and how far apart.
        for size, stride in zip(self.sizes, self.strides):
            if size > 1:
                joins = runs and runs[-1][1] == size * stride
                runs.append((size * (runs.pop()[0] if joins else 1), stride))
        strides, left, stride = [], 1, 0
        for size in reversed(sizes):
            if left == 1 and size > 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride if size > 1 else 0)
            left, stride = left // size, stride * size
        return self.strided(sizes, strides[::-1])
