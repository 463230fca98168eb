"""The constants of a program, and the uploads that put them on the device."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from texeltwin.accelerated.compiler.memory_plan import MemoryPlan, Stored
from texeltwin.accelerated.kernels.dispatch import Dispatch
from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.lowering.context import Compiler, Constant, Context
from texeltwin.accelerated.lowering.each import copy
from texeltwin.accelerated.vulkan.memory import Buffer
from texeltwin.reference.dtypes import Array, dtype_of


class Upload(NamedTuple):
    """Dispatches that run once, after `array` has been put in `staging`, and fill `stored`."""

    name: str
    stored: Stored
    dispatches: Sequence[Dispatch]
    prepacked: tuple[str, int] | None
    staging: Tensor
    array: Array


class Constants:
    def __init__(self, memory: MemoryPlan) -> None:
        self._memory = memory
        self._tensors: dict[Hashable, Tensor] = {}
        # The uploads that have yet to run.
        self.pending: list[Upload] = []

    def get(self, compiler: Compiler, wanted: Constant) -> Tensor:
        if wanted.key in self._tensors:
            return self._tensors[wanted.key]
        array = wanted.data()
        if not array.size:
            return Tensor.without_memory(array.shape, dtype_of(array))
        sizes, method, fill = wanted.prepack or (array.shape, None, copy)
        stored = self._memory.persistent(sizes, dtype_of(array), wanted.placement)
        # Staged in its own memory order, so that the host never transposes a weight.
        order = sorted(range(array.ndim), key=lambda dim: -abs(array.strides[dim]))
        array = array.transpose(order)
        staging = Tensor.contiguous(Buffer(array.nbytes), dtype_of(array), array.shape)
        ctx = Context(compiler, wanted.name, site="constant")
        fill(ctx, staging.permute(np.argsort(order).tolist()), stored.tensor)
        self.pending.append(Upload(wanted.name, stored, ctx.dispatches, method, staging, array))
        self._tensors[wanted.key] = stored.tensor
        return stored.tensor
