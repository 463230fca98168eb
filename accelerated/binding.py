"""From dispatches to what a command buffer needs: pipelines, parameters and descriptor sets."""

import array
import functools
from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np

from texeltwin.accelerated.commands import Bound
from texeltwin.accelerated.descriptors import DescriptorSets, StandIns
from texeltwin.accelerated.device import Device
from texeltwin.accelerated.dispatch import Choice, Dispatch
from texeltwin.accelerated.limits import Limits
from texeltwin.accelerated.memory import (
    ALIGNMENT,
    IMAGE_FORMATS,
    ITEM_SIZES,
    Buffer,
    Image,
    Resource,
    pack_descriptor,
)
from texeltwin.accelerated.pipelines import Pipelines
from texeltwin.accelerated.source import ACCESS_WORDS, Kernel, Port
from texeltwin.accelerated.tensor import Literal
from texeltwin.reference.layout import STORAGES, ceil_div, round_up

# The two words at the end of an Access.
_LITERAL_WORDS = (ACCESS_WORDS - 2, ACCESS_WORDS - 1)


@functools.cache
def _port(name: str, dtype: str, storage: str | None) -> Port:
    """With None, for every storage that the dtype can have. A literal needs no binding."""
    every = STORAGES if dtype in IMAGE_FORMATS else ("buffer",)
    return Port(name, dtype, name == "y", tuple(x for x in every if storage in (x, None)))


class Binder:
    """Chooses each dispatch's kernel, for one program.

    A generic kernel reads every parameter at run time, even its tensors' storage, so a few of them
    serve all the graphs of a campaign. A specialized one has each word compiled in, until that word
    is seen to change with the shape.
    """

    def __init__(
        self, device: Device, pipelines: Pipelines, stand_ins: StandIns, limits: Limits
    ) -> None:
        self.device, self.pipelines, self.stand_ins = device, pipelines, stand_ins
        self.limits = limits
        self.page_bytes = 1 << max(limits.buffer_bytes, ALIGNMENT).bit_length() - 1
        # By the output's dtype, so that losing a feature changes only the kernels that use it.
        self._features = {
            dtype: (
                ("HAS_8BIT_STORAGE", int(size == 1 and limits.storage_8bit)),
                ("HAS_16BIT_STORAGE", int(size == 2 and limits.storage_16bit)),
                ("HAS_INT64", int(limits.int64)),
            )
            for dtype, size in ITEM_SIZES.items()
        }
        self._constants: dict[object, tuple[int | None, ...]] = {}
        # Which words are constants, for a quick check that none of them has changed.
        self._masks: dict[object, list[bool]] = {}

    def learn(self, dispatch: Dispatch, words: Sequence[int]) -> None:
        """Keep as constants only the words that have had one value at every shape so far."""
        key = (dispatch.site, dispatch.shader, len(words))
        known = self._constants.get(key)
        if known is None:
            floats = set(_float_words(dispatch))
            known = tuple(None if i in floats else int(word) for i, word in enumerate(words))
        elif list(compress(words, self._masks[key])) == list(compress(known, self._masks[key])):
            return
        self._constants[key] = tuple(
            [old if old == word else None for old, word in zip(known, words)]
        )
        self._masks[key] = [word is not None for word in self._constants[key]]

    def kernel(self, dispatch: Dispatch, word_count: int) -> Kernel:
        ports = []
        for name, access in zip(("y", *dispatch.inputs), dispatch.accesses):
            resource = access.tensor.resource
            port = _port(
                name, access.tensor.dtype, resource.storage if dispatch.specialized else None
            )
            if isinstance(resource, Buffer) and resource.nbytes > self.page_bytes:
                port = Port(*port[:4], ceil_div(resource.nbytes, self.page_bytes), self.page_bytes)
            ports.append(port)
        return Kernel(
            dispatch.shader,
            dispatch.defines,
            tuple(ports),
            self._constants[dispatch.site, dispatch.shader, word_count]
            if dispatch.specialized
            else None,
            tuple([x.options for x in dispatch.params.values() if type(x) is Choice]),
            dispatch.status is not None,
            self._features[dispatch.y.tensor.dtype],
        )


def _float_words(dispatch: Dispatch) -> Iterator[int]:
    """These are never compiled in: a compiler would fold `x * 0.0` to 0 even for a NaN."""
    start = 0
    for value in dispatch.params.values():
        if isinstance(value, float):
            yield start
        start += len(value) if type(value) is tuple else 1
    for access in dispatch.accesses:
        if isinstance(access.tensor.resource, Literal):
            yield from (start + i for i in _LITERAL_WORDS)
        start += ACCESS_WORDS


class Batch:
    """Dispatches made ready together. Their parameters lie end to end in `params`."""

    def __init__(self, binder: Binder, dispatches: Sequence[Dispatch]) -> None:
        self._binder, self._dispatches = binder, dispatches
        self._kernels, self._ranges, blocks, end = [], [], [], 0
        all_words = [dispatch.words() for dispatch in dispatches]
        # Dispatches that share a site must all be seen before any of them gets its kernel.
        for dispatch, words in zip(dispatches, all_words):
            if dispatch.specialized:
                binder.learn(dispatch, words)
        for dispatch, words in zip(dispatches, all_words):
            self._kernels.append(binder.kernel(dispatch, len(words)))
            block = (
                array.array("i", words).tobytes().ljust(round_up(4 * len(words), ALIGNMENT), b"\0")
            )
            blocks.append(block)
            self._ranges.append((end, len(block)))
            end += len(block)
        self.params = np.frombuffer(b"".join(blocks), np.uint8)

    def bind(self, params: Buffer, sets: DescriptorSets) -> list[Bound]:
        """Call this once the resources have memory. `params` must hold ours whenever they run."""
        binder, dispatches = self._binder, self._dispatches
        pipelines = binder.pipelines.get(self._kernels, [x.params for x in dispatches])
        resources = [_resources(dispatch) for dispatch in dispatches]
        keys = list(zip(pipelines, self._ranges, resources))
        handles = sets.get(keys, lambda i: self._descriptors(i, params))
        bound = []
        for dispatch, pipeline, handle, (y, *inputs) in zip(
            dispatches, pipelines, handles, resources
        ):
            rows = ceil_div(dispatch.workgroups, binder.limits.workgroups)
            grid = (ceil_div(dispatch.workgroups, rows), rows)
            reads, writes = list(filter(None, inputs)), list(filter(None, (y, dispatch.status)))
            bound.append(Bound(dispatch.shader, pipeline, handle, grid, reads, writes))
        return bound

    def _descriptors(self, i: int, params: Buffer) -> bytes:
        dispatch, page_bytes = self._dispatches[i], self._binder.page_bytes
        start, size = self._ranges[i]
        parts = [pack_descriptor(params.number, params.offset + start, size)]
        if dispatch.status:
            parts.append(dispatch.status.descriptors(page_bytes))
        for port, access in zip(self._kernels[i].ports, dispatch.accesses):
            resource = access.tensor.resource
            for storage in port.storages:
                if storage != resource.storage:
                    serial = i + 1 if port.writable else 0
                    parts.append(self._binder.stand_ins.get(port.dtype, serial)[storage])
                elif isinstance(resource, Buffer):
                    parts.append(resource.descriptors(page_bytes))
                elif isinstance(resource, Image):
                    parts.append(resource.descriptor)
        return b"".join(parts)


def _resources(dispatch: Dispatch) -> tuple[Resource | None, ...]:
    return tuple(
        [None if isinstance(r := x.tensor.resource, Literal) else r for x in dispatch.accesses]
    )
