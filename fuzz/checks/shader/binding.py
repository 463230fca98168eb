"""How a user describes a shader's tensors and parameters, and how those become bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from texeltwin.accelerated.user_shader.reflection import Interface
from texeltwin.reference.dtypes import DTYPES, Array, Shape
from texeltwin.reference.errors import Error, require
from texeltwin.reference.layout import DEFAULT_AXIS_MAP, Layout, round_up
from texeltwin.reference.prepack import CONV_METHODS, prepack_bias, prepack_conv


@dataclass(frozen=True)
class Binding:
    """A tensor of the shader, by name, with its own dtype, packing or prepacking."""

    name: str
    dtype: str | None = None
    # Without this, it has the packed dim that is drawn for all the tensors.
    packed_dim: int | None = None
    # A method of `prepack_conv`, or "bias".
    prepack: str | None = None

    def __post_init__(self) -> None:
        require(self.dtype in (None, *DTYPES), f"{self.name}: unknown dtype {self.dtype!r}")
        methods = (*CONV_METHODS, "bias")
        require(
            self.prepack in (None, *methods),
            f"{self.name}: prepack must be one of {', '.join(methods)}, not {self.prepack!r}",
        )

    def prepacked(self, array: Array, storage: str) -> tuple[Layout, Array]:
        """The texels, and a layout that has their extents."""
        assert self.prepack
        texels = (
            prepack_bias(array) if self.prepack == "bias" else prepack_conv(array, self.prepack)
        )
        layout = Layout((4, *texels.shape[1:3]), 2, storage, DEFAULT_AXIS_MAP)
        return layout, texels if layout.is_texture else texels.ravel()


def whcn(values: Sequence[int], fill: int = 1) -> Shape:
    """Sizes or strides in PyTorch order, as a shader's ivec4: the width first."""
    return (*reversed(values), *[fill] * (4 - len(values)))


def _numbers(name: str, value: Any, scalar: str, count: int) -> Array:
    given = np.ravel(value)
    kinds, wanted = ("biuf", "number") if scalar[0] == "f" else ("biu", "integer")
    if given.size != count or given.dtype.kind not in kinds:
        plural = "s" if count > 1 else ""
        raise Error(f"the parameter {name} takes {count} {wanted}{plural}, not {value!r}")
    numbers = given.astype(scalar)
    require(scalar[0] == "f" or (numbers == given).all(), f"{name} cannot hold {value!r}")
    return numbers


def encode(
    interface: Interface, params: Mapping[str, Any]
) -> tuple[dict[int | None, bytes], dict[int, bytes]]:
    """The parameters as bytes: each block by binding, and each specialization constant by id."""
    require(isinstance(params, Mapping), f"params must give a dict, not {params!r}")
    needed = dict.fromkeys(x.name for fields in interface.blocks.values() for x in fields)
    known = [*needed, *interface.constants]
    if unknown := params.keys() - set(known):
        raise Error(f"the shader has no parameter {min(unknown)}, only: {', '.join(known)}")
    if missing := [name for name in needed if name not in params]:
        raise Error(f"params must also give: {', '.join(missing)}")
    blocks = {}
    for binding, fields in interface.blocks.items():
        block = bytearray(round_up(max(max(x.offsets) + int(x.scalar[1]) for x in fields)))
        for name, scalar, offsets in fields:
            for at, number in zip(offsets, _numbers(name, params[name], scalar, len(offsets))):
                block[at : at + number.nbytes] = number.tobytes()
        blocks[binding] = bytes(block)
    constants = {
        key: _numbers(name, params[name], scalar, 1).tobytes()
        for name, (key, scalar) in interface.constants.items()
        if name in params
    }
    return blocks, constants
