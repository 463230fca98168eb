"""From dispatches to what a command buffer needs: pipelines, parameters and descriptor sets."""

import array
import functools
from collections.abc import Hashable, Iterator, Sequence
from itertools import compress

import numpy as np

from texeltwin.accelerated.kernels.dispatch import LITERAL_WORDS, Access, Choice, Dispatch, spans
from texeltwin.accelerated.kernels.pipelines import Pipelines
from texeltwin.accelerated.kernels.source import Kernel, Port
from texeltwin.accelerated.kernels.tensor import Literal
from texeltwin.accelerated.vulkan.commands import Bound, Grid
from texeltwin.accelerated.vulkan.descriptors import DescriptorSets, Key, StandIns
from texeltwin.accelerated.vulkan.device import Device
from texeltwin.accelerated.vulkan.limits import Limits
from texeltwin.accelerated.vulkan.memory import (
    ALIGNMENT,
    IMAGE_FORMATS,
    ITEM_SIZES,
    Buffer,
    pack_descriptor,
)
from texeltwin.reference.errors import LimitError
from texeltwin.reference.layout import STORAGES, ceil_div, round_up
from texeltwin.reference.protocol import Options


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
        self,
        device: Device,
        pipelines: Pipelines,
        stand_ins: StandIns,
        limits: Limits,
        options: Options,
    ) -> None:
        self.device, self.pipelines, self.stand_ins = device, pipelines, stand_ins
        self.limits, self.checked = limits, options.poison
        # A whole model should stay close to its release build, and would compile slowly.
        self._instrumented = options.poison and options.specialized is not None
        self.page_bytes = 1 << max(limits.buffer_bytes, ALIGNMENT).bit_length() - 1
        self._constants: dict[object, tuple[int | None, ...]] = {}
        # Which words are constants, and those alone, for a quick check that none has changed.
        self._checks: dict[object, tuple[list[bool], list[int]]] = {}

    def learn(self, dispatch: Dispatch) -> None:
        """Keep as constants only the words that have had one value at every shape so far."""
        words, key = dispatch.words, _site(dispatch)
        known = self._constants.get(key)
        if known is None:
            floats = set(_float_words(dispatch))
            known = tuple(None if i in floats else int(word) for i, word in enumerate(words))
        elif list(compress(words, self._checks[key][0])) == self._checks[key][1]:
            return
        self._constants[key] = tuple(
            [old if old == word else None for old, word in zip(known, words)]
        )
        mask = [word is not None for word in self._constants[key]]
        self._checks[key] = (mask, list(compress(words, mask)))

    def _ports(self, dispatch: Dispatch, any_storage: bool) -> list[Port]:
        ports = []
        for name, access in dispatch.accesses.items():
            resource = access.tensor.resource
            port = _port(name, access.tensor.dtype, None if any_storage else resource.storage)
            if isinstance(resource, Buffer) and resource.nbytes > self.page_bytes:
                port = Port(*port[:4], ceil_div(resource.nbytes, self.page_bytes), self.page_bytes)
            ports.append(port)
        return ports

    def _storage_buffers(self, dispatch: Dispatch, ports: Sequence[Port]) -> int:
        own = self.checked + (dispatch.status is not None)
        return own + sum([port.pages for port in ports if "buffer" in port.storages])

    def kernel(self, dispatch: Dispatch) -> Kernel:
        ports, most = self._ports(dispatch, not dispatch.specialized), self.limits.storage_buffers
        features = _features(self.limits, dispatch, ports)
        usual = features == _features(self.device.limits, dispatch, ports)
        if self._storage_buffers(dispatch, ports) > most:
            ports, usual = self._ports(dispatch, any_storage=False), False
            if (count := self._storage_buffers(dispatch, ports)) > most:
                raise LimitError(
                    f"{dispatch.label} needs {count} storage buffers, and the device binds {most}. "
                    "Tensors in textures need none"
                )
        return Kernel(
            dispatch.shader,
            dispatch.defines,
            tuple(ports),
            self._constants[_site(dispatch)] if dispatch.specialized else None,
            tuple([x.options for x in dispatch.params.values() if type(x) is Choice]),
            dispatch.status is not None,
            self.checked,
            self._instrumented,
            features,
            usual and not dispatch.specialized and all(port.pages == 1 for port in ports),
            # Lavapipe compiles a shader again for each value of a scalar that decides its branches.
            not dispatch.specialized and "llvmpipe" not in self.device.adapter.name,
        )


def _features(
    limits: Limits, dispatch: Dispatch, ports: Sequence[Port]
) -> tuple[tuple[str, int], ...]:
    """Only those that it needs, so that losing a feature changes no other kernel."""
    size, dtypes = ITEM_SIZES[ports[0].dtype], [port.dtype for port in ports]
    uses_int64 = "int64" in dtypes or ("USES_INT64", 1) in dispatch.defines
    return (
        ("HAS_8BIT_STORAGE", int(size == 1 and limits.storage_8bit)),
        ("HAS_16BIT_STORAGE", int(size == 2 and limits.storage_16bit)),
        ("HAS_FLOAT_CONTROLS", int(limits.float_controls)),
        ("HAS_FLOAT16", int("float16" in dtypes and limits.float16 and limits.float_controls)),
        ("HAS_HALF_STORES", int(dtypes[0] == "float16" and limits.half_stores)),
        ("USES_INT64", int(uses_int64)),
        ("EMULATES_INT64", int(uses_int64 and not limits.int64)),
    )


def _site(dispatch: Dispatch) -> Hashable:
    return (dispatch.site, dispatch.shader, len(dispatch.words))


def _float_words(dispatch: Dispatch) -> Iterator[int]:
    """These are never compiled in: a compiler would fold `x * 0.0` to 0 even for a NaN."""
    values = [*dispatch.accesses.values(), *dispatch.params.values()]
    for value, span in zip(values, spans(len(dispatch.accesses), dispatch.params)):
        if isinstance(value, float):
            yield span.start
        elif isinstance(value, Access) and isinstance(value.tensor.resource, Literal):
            yield from (span[i] for i in LITERAL_WORDS)


def _in_rows(workgroups: int, rows: int) -> Grid:
    return (ceil_div(workgroups, rows), rows)


class Batch:
    """Dispatches made ready together. Their parameters lie end to end in `params`."""

    def __init__(self, binder: Binder, dispatches: Sequence[Dispatch]) -> None:
        self._binder, self._dispatches = binder, dispatches
        # The repeats of a dispatch have its very list of words.
        distinct = {id(dispatch.words): dispatch for dispatch in dispatches}
        # Dispatches that share a site must all be seen before any of them gets its kernel.
        for dispatch in distinct.values():
            if dispatch.specialized:
                binder.learn(dispatch)
        self._kernels = {key: binder.kernel(dispatch) for key, dispatch in distinct.items()}
        self._params = [dispatch.params for dispatch in distinct.values()]
        self._ranges, blocks = {}, bytearray()
        for key, dispatch in distinct.items():
            size = round_up(4 * len(dispatch.words), ALIGNMENT)
            self._ranges[key] = (len(blocks), size)
            blocks += array.array("i", dispatch.words).tobytes().ljust(size, b"\0")
        # In a checked build each dispatch has a flag of its own, so that none waits on another.
        self._flags = range(len(blocks), len(blocks) + ALIGNMENT * len(dispatches), ALIGNMENT)
        blocks += bytes(ALIGNMENT * len(dispatches) * binder.checked)
        self.params = np.frombuffer(blocks, np.uint8)

    @functools.cached_property
    def wiring(self) -> list[Key]:
        """All that decides the commands, but for their grids. This compiles what is missing."""
        binder = self._binder
        found = binder.pipelines.get(list(self._kernels.values()), self._params)
        shared = dict(zip(self._kernels, zip(found, self._ranges.values())))
        return [
            (*shared[id(x.words)], binder.checked and flag, x.resources)
            for x, flag in zip(self._dispatches, self._flags)
        ]

    def grids(self) -> list[Grid]:
        most = self._binder.limits.workgroups
        counts = [x.workgroups for x in self._dispatches]
        return [(n, 1) if n <= most else _in_rows(n, ceil_div(n, most)) for n in counts]

    def bind(self, params: Buffer, sets: DescriptorSets) -> list[Bound]:
        """Call this once the resources have memory. `params` must hold ours whenever they run."""
        handles = sets.get(self.wiring, lambda i: self._descriptors(i, params))
        bound = []
        for dispatch, (pipeline, *_), handle, grid, at in zip(
            self._dispatches, self.wiring, handles, self.grids(), self._flags
        ):
            reads = list(filter(None, dispatch.resources[1:]))
            writes = list(filter(None, (dispatch.resources[0], dispatch.status)))
            flag = params.mapped[at : at + 1] if self._binder.checked else None
            bound.append(Bound(dispatch.shader, pipeline, handle, grid, reads, writes, 1, flag))
        return bound

    def _descriptors(self, i: int, params: Buffer) -> bytes:
        binder, dispatch = self._binder, self._dispatches[i]
        start, size = self._ranges[id(dispatch.words)]
        parts = [pack_descriptor(params.number, params.offset + start, size)]
        if dispatch.status:
            parts.append(dispatch.status.descriptors(binder.page_bytes))
        if binder.checked:
            parts.append(pack_descriptor(params.number, params.offset + self._flags[i], 4))
        for port, resource in zip(self._kernels[id(dispatch.words)].ports, dispatch.resources):
            for storage in port.storages:
                if resource is None or storage != resource.storage:
                    serial = i + 1 if port.writable else 0
                    as_bits = port.writable and binder.limits.stores_as_bits(port.dtype)
                    parts.append(binder.stand_ins.get(port.dtype, serial, as_bits)[storage])
                elif isinstance(resource, Buffer):
                    parts.append(resource.descriptors(binder.page_bytes))
                else:
                    parts.append(resource.descriptor(port.writable))
        return b"".join(parts)
