"""From dispatches to what a command buffer needs: pipelines, parameters and descriptor sets."""

import array
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from texeltwin.accelerated.kernels.dispatch import Dispatch
from texeltwin.accelerated.kernels.pipelines import Pipelines
from texeltwin.accelerated.kernels.specialization import Specializer
from texeltwin.accelerated.vulkan.commands import Grid, ReadyDispatch
from texeltwin.accelerated.vulkan.descriptors import DescriptorSets, DummyDescriptors, Key
from texeltwin.accelerated.vulkan.device import Device
from texeltwin.accelerated.vulkan.memory import ALIGNMENT, Buffer, pack_descriptor
from texeltwin.reference.layout import ceil_div, round_up


class Binder(NamedTuple):
    """What one program needs to bind its dispatches. All but the specializer are the backend's."""

    device: Device
    pipelines: Pipelines
    dummies: DummyDescriptors
    specializer: Specializer


def _in_rows(workgroups: int, rows: int) -> Grid:
    return (ceil_div(workgroups, rows), rows)


class Batch:
    """Dispatches that are bound together. Their uniform blocks lie end to end in `params`."""

    def __init__(self, binder: Binder, dispatches: Sequence[Dispatch]) -> None:
        self._binder, self._dispatches, specializer = binder, dispatches, binder.specializer
        # The dispatches of a repeated block share one list of words.
        distinct = {id(dispatch.words): dispatch for dispatch in dispatches}
        # Dispatches that share a site must all be seen before any of them gets its kernel.
        for dispatch in distinct.values():
            if dispatch.specialized:
                specializer.learn(dispatch)
        self._kernels = {key: specializer.kernel(dispatch) for key, dispatch in distinct.items()}
        self._distinct = list(distinct.values())
        self._ranges, blocks = {}, bytearray()
        for key, dispatch in distinct.items():
            size = round_up(4 * len(dispatch.words), ALIGNMENT)
            self._ranges[key] = (len(blocks), size)
            blocks += array.array("i", dispatch.words).tobytes().ljust(size, b"\0")
        # In a checked build each dispatch has a flag of its own, so that none waits on another.
        self._flags = range(len(blocks), len(blocks) + ALIGNMENT * len(dispatches), ALIGNMENT)
        if specializer.checked:
            blocks += bytes(ALIGNMENT * len(dispatches))
        self.params = np.frombuffer(blocks, np.uint8)

    @functools.cached_property
    def signatures(self) -> list[Key]:
        """All that decides the commands, but for their grids. This compiles missing pipelines."""
        specializer = self._binder.specializer
        found = self._binder.pipelines.get(list(self._kernels.values()), self._distinct)
        shared = dict(zip(self._kernels, zip(found, self._ranges.values())))
        return [
            (*shared[id(x.words)], specializer.checked and flag, x.resources)
            for x, flag in zip(self._dispatches, self._flags)
        ]

    def grids(self) -> list[Grid]:
        most = self._binder.specializer.limits.workgroups
        counts = [x.workgroups for x in self._dispatches]
        return [(n, 1) if n <= most else _in_rows(n, ceil_div(n, most)) for n in counts]

    def bind(self, params: Buffer, sets: DescriptorSets) -> list[ReadyDispatch]:
        """Call this once the resources have memory. `params` must hold `self.params` at a run."""
        handles = sets.get(self.signatures, lambda i: self._descriptors(i, params))
        ready = []
        for dispatch, (pipeline, *_), handle, grid, at in zip(
            self._dispatches, self.signatures, handles, self.grids(), self._flags
        ):
            reads = list(filter(None, dispatch.resources[1:]))
            writes = list(filter(None, (dispatch.resources[0], dispatch.status)))
            flag = params.mapped[at : at + 1] if self._binder.specializer.checked else None
            ready.append(
                ReadyDispatch(dispatch.shader, pipeline, handle, grid, reads, writes, 1, flag)
            )
        return ready

    def _descriptors(self, i: int, params: Buffer) -> bytes:
        (_, _, dummies, specializer), dispatch = self._binder, self._dispatches[i]
        start, size = self._ranges[id(dispatch.words)]
        parts = [pack_descriptor(params.address, params.offset + start, size)]
        if dispatch.status:
            parts.append(dispatch.status.descriptors(specializer.page_bytes))
        if specializer.checked:
            parts.append(pack_descriptor(params.address, params.offset + self._flags[i], 4))
        for port, resource in zip(self._kernels[id(dispatch.words)].ports, dispatch.resources):
            for storage in port.storages:
                if resource is None or storage != resource.storage:
                    serial = i + 1 if port.writable else 0
                    as_bits = port.writable and specializer.limits.stores_as_bits(port.dtype)
                    parts.append(dummies.get(port.dtype, serial, as_bits)[storage])
                elif isinstance(resource, Buffer):
                    parts.append(resource.descriptors(specializer.page_bytes))
                else:
                    parts.append(resource.descriptor(port.writable))
        return b"".join(parts)
