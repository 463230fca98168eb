"""Chooses the kernel for each dispatch: generic, or with its parameters compiled in."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from itertools import compress

from texeltwin.accelerated.kernels.dispatch import Access, Choice, Dispatch, type_of
from texeltwin.accelerated.kernels.params import TYPES, std140
from texeltwin.accelerated.kernels.source import Kernel, Port
from texeltwin.accelerated.kernels.tensor import Literal
from texeltwin.accelerated.vulkan.device import Device
from texeltwin.accelerated.vulkan.limits import Limits
from texeltwin.accelerated.vulkan.memory import ALIGNMENT, IMAGE_FORMATS, ITEM_SIZES, Buffer
from texeltwin.reference.errors import LimitError
from texeltwin.reference.layout import STORAGES, ceil_div
from texeltwin.reference.protocol import Options


@functools.cache
def _port(name: str, dtype: str, storage: str | None) -> Port:
    """A port for this storage or, with None, for every storage that the dtype can have."""
    every = STORAGES if dtype in IMAGE_FORMATS else ("buffer",)
    return Port(name, dtype, name == "y", tuple(x for x in every if storage in (x, None)))


class Specializer:
    """Chooses each dispatch's kernel, for one program.

    A generic kernel reads every parameter at run time, even its tensors' storage, so a few of them
    serve all the graphs of a campaign. A specialized one has each word compiled in, until that word
    is seen to change with the shape.
    """

    def __init__(self, device: Device, options: Options) -> None:
        self._device, self.checked = device, options.poison
        self.limits = limits = device.limits.lowered(options.limits)
        # Not in the check of a whole model, which should stay close to its release build.
        self._instrumented = options.poison and options.specialized is not None
        self.page_bytes = 1 << max(limits.buffer_bytes, ALIGNMENT).bit_length() - 1
        # A generic kernel indexes its arrays at run time. Mesa's compiler for Mali keeps those of
        # up to 256 bytes in registers, and then takes 40 times as long, spilling them.
        self._spare_elements = 16 if "Mali" in device.adapter.name else 0
        self._constants: dict[object, tuple[int | None, ...]] = {}
        # By site: a mask of the constant words, and their values, to check quickly for a change.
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
        usual = features == _features(self._device.limits, dispatch, ports)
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
            (*features, ("SPARE_ELEMENTS", 0 if dispatch.specialized else self._spare_elements)),
            usual and not dispatch.specialized and all(port.pages == 1 for port in ports),
            # Lavapipe compiles a shader again for each value of a scalar that decides its branches.
            not dispatch.specialized and not self._device.is_lavapipe,
        )


def _features(
    limits: Limits, dispatch: Dispatch, ports: Sequence[Port]
) -> tuple[tuple[str, int], ...]:
    """The feature macros. Each is set only where it matters, so that kernels can be shared."""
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
    """The words never to compile in, since a compiler folds `x * 0.0` to 0 even for a NaN."""
    values, (_, literal) = dispatch.block.values(), TYPES["Access"].members["literal"]
    for value, span in zip(values, std140(map(type_of, values))):
        if isinstance(value, float):
            yield span.start
        elif isinstance(value, Access) and isinstance(value.tensor.resource, Literal):
            yield from range(span.start, span.stop)[literal]
