"""The core of every model reader: checked arrays, ATen calls, and a list of what is unsupported."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from texeltwin.formats import aten
from texeltwin.formats.aten.movement import reshape
from texeltwin.formats.aten.promotion import as_tensor, default_dtype
from texeltwin.formats.aten.registry import Rule
from texeltwin.formats.aten.symbolic import item, select_as_symint
from texeltwin.formats.builder import Builder, Formula, Symbol, Tensor, dummy
from texeltwin.formats.unpacking import check_growth
from texeltwin.reference.dtypes import DTYPES, Array
from texeltwin.reference.errors import MALFORMED, Error, UnsupportedError, require
from texeltwin.reference.graph import Graph, check_limits
from texeltwin.reference.inputs import Dim, Input
from texeltwin.reference.op import Meta

T = TypeVar("T")
MAX_CALLS = 250_000
# Equal weights are stored once, so a model that repeats a layer is larger than its file.
_MAX_SHARING = 64
# What a file says of a result: a tensor's largest shape and stored dtype, or None for an integer.
Declared = Meta | None
# A declared size that varies, and whose maximum the file does not give.
UNKNOWN = -1
# The dtypes that float32 replaces, each with the type that its bits are read as.
REPLACED = {"float64": "float64", "bfloat16": "uint16"}


def pick[T](items: Sequence[T], index: int, what: str) -> T:
    require(0 <= index < len(items), f"it refers to {what} {index}, but has {len(items)}")
    return items[index]


def choose_method(names: Sequence[str], wanted: str | None, usual: str) -> str:
    name = wanted or (names[0] if len(names) == 1 else usual)
    if name not in names:
        raise Error(f"it has no method {name!r}: choose with --method from {sorted(names)}")
    return name


def bounded(sizes: Sequence[int]) -> tuple[int | Dim, ...]:
    """An input's dims, from a file that gives its largest shape but not which dims vary."""
    return tuple(Dim(0, size) if size > 1 else size for size in sizes)


def argument_names(rule: Rule) -> list[str]:
    return [p.name for p in rule.parameters if p.annotation is not Builder]


class _TooSmallError(Exception):
    """A tensor is smaller than its declared shape. The argument is by how many elements."""


class Importer:
    def __init__(self, example: int | None = None) -> None:
        self.builder = Builder()
        self.unsupported: dict[str, str] = {}
        self._replaced: set[str] = set()
        self._calls = 0
        # The value that an integer read from an input has at the largest shapes, if it is known.
        self._example = example
        self._reads_data = False
        # The bytes of all constants, those of the buffers that they are read from, and the buffers.
        self._asked = self._held = 0
        self._buffers: dict[int, object] = {}

    def lacks(self, what: str) -> None:
        self.unsupported.setdefault(what, self.builder.origin)

    def dtype(self, stored: str) -> str:
        if stored not in (*DTYPES, *REPLACED):
            self.lacks(f"tensors of {stored}")
        return stored if stored in DTYPES else "float32"

    def zeros(self, meta: Meta) -> Array:
        """An array of zeros that takes no memory, whatever size the file claims."""
        return np.broadcast_to(np.zeros((), self.dtype(meta.dtype)), self._checked(meta).shape)

    def _checked(self, meta: Meta) -> Meta:
        require(min(meta.shape, default=0) >= 0, f"shape {meta.shape} has a negative size")
        check_limits(Meta(meta.shape, "float32"))
        return meta

    def charge(self, nbytes: int, data: bytes | memoryview) -> None:
        """Count a constant against the memory limit, since many may share the same bytes."""
        whole = memoryview(data).obj
        if id(whole) not in self._buffers:
            self._buffers[id(whole)] = whole
            self._held += memoryview(whole).nbytes
        self._asked += nbytes
        check_growth(self._asked, self._held, _MAX_SHARING)

    def array(self, data: bytes | memoryview, meta: Meta) -> Array:
        """A view of the start of `data`, unless it has to be converted."""
        if self.dtype(meta.dtype) != meta.dtype and meta.dtype not in REPLACED:
            return self.zeros(meta)
        stored = np.dtype(REPLACED.get(meta.dtype, meta.dtype))
        count = math.prod(self._checked(meta).shape)
        if count * stored.itemsize > len(data):
            raise Error(f"a {meta.dtype} constant of shape {meta.shape} has {len(data)} bytes")
        self.charge(count * stored.itemsize, data)
        array = np.frombuffer(data, stored, count)
        if meta.dtype == "bfloat16":
            array = (array.astype(np.uint32) << 16).view(np.float32)
        elif meta.dtype == "bool":
            array = array.view(np.uint8) != 0
        with np.errstate(all="ignore"):
            return np.require(array, self.dtype(meta.dtype), "A").reshape(meta.shape)

    def input(self, name: str, dtype: str, dims: tuple[int | Dim, ...]) -> Tensor:
        x = Input(name, self.dtype(dtype), dims)
        meta = self._checked(Meta(x.shape, dtype))
        return self.fit(self.builder.input(x), meta)

    def call(self, name: str, arguments: Sequence[Any], dtype: str | None = None) -> Any:
        """Add an ATen call. With the result's stored `dtype`, any dtype argument is ignored."""
        found, given = aten.find(name), list(arguments)
        if found is None:
            raise UnsupportedError(name)
        if found.function in (item, select_as_symint):
            self._reads_data = True
            given += [-(2**31), 2**31 - 1, self._example or 0]
        if dtype and "dtype" in (names := argument_names(found)[: len(given)]):
            given[names.index("dtype")] = None
        return aten.call(self.builder, name, given, dtype and self.dtype(dtype))

    def step(self, origin: str, declared: Sequence[Declared], run: Callable[[], Any]) -> list[Any]:
        """Run one call of the file, and check its results against what the file declares.

        An unsupported call is noted and gives dummy results, so that one error can list them all.
        """
        self.builder.origin, self._calls = origin, self._calls + 1
        require(self._calls <= MAX_CALLS, f"it is past the limit of {MAX_CALLS} calls")
        try:
            given = run()
            results = given if isinstance(given, list) else [given]
            if len(results) != len(declared):
                raise Error(f"it gives {len(results)} results, but the file has {len(declared)}")
            return [self.fit(x, meta) if meta else x for x, meta in zip(results, declared)]
        except UnsupportedError as error:
            self.lacks(str(error))
        except (Error, *MALFORMED) as error:
            if not self.unsupported:  # Otherwise a dummy result may be the cause.
                reason = error if isinstance(error, Error) else f"malformed arguments ({error!r})"
                raise Error(f"{origin}: {reason}" if origin else str(reason)) from None
        return [self._dummy(meta) if meta else 1 for meta in declared]

    def _dummy(self, meta: Meta) -> Tensor:
        shape = [2 if size == UNKNOWN else size for size in meta.shape]
        return dummy(self.builder, shape, self.dtype(meta.dtype))

    def fit(self, x: Tensor, meta: Meta) -> Tensor:
        """`x` in the declared dtype. A size that never varies must be the declared one."""
        require(isinstance(x, Tensor), "a number stands where a tensor is declared")
        if x.shape != meta.shape:
            # The delegates store rank 0 as shape (1,).
            if {*x.shape, *meta.shape} == {1}:
                x = reshape(x, meta.shape)
            pairs = zip(x.sizes, meta.shape)
            wrong = (isinstance(n, int) and want not in (n, UNKNOWN) for n, want in pairs)
            if x.rank != len(meta.shape) or any(wrong):
                raise Error(f"its shape is {x.shape}, but the file declares {meta.shape}")
            missing = max(want - n for n, want in zip((0, *x.shape), (0, *meta.shape)))
            if missing and self._reads_data and self._example is None:
                raise _TooSmallError(missing)
        # Python's floats are stored as float64 constants, which alone need no choice of precision.
        if meta.dtype in REPLACED and x.data is None:
            self._replaced.add(meta.dtype)
        return x.to(self.dtype(meta.dtype))

    def refuse_unsupported(self, preposition: str = "at") -> None:
        if self.unsupported:
            lines = (
                f"{what} ({preposition} {at})" if at else what
                for what, at in self.unsupported.items()
            )
            raise UnsupportedError("these are not supported:\n  " + "\n  ".join(lines))

    def finish(self, outputs: Sequence[Any]) -> Graph:
        """The graph. A number among the outputs gets rank 0, and other objects are left out."""
        b = self.builder
        tensors = []
        for x in outputs:
            if isinstance(x, Formula):
                tensors.append(as_tensor(b, x.operand(), default_dtype(x.at_largest)))
            elif isinstance(x, Tensor | Symbol | int | float):
                tensors.append(as_tensor(b, x, default_dtype(x)))
        graph = b.finish(tensors)
        if self._replaced:
            return replace(graph, replaced_dtypes=tuple(sorted(self._replaced)))
        return graph


def imported(read: Callable[[Importer], Sequence[Any]]) -> Graph:
    """The graph whose outputs `read` gives.

    No file says how large an integer read from an input, such as a position, may be. It is taken to
    be 0 at the largest shapes, unless that leaves a tensor smaller than the file declares.
    """

    def attempt(example: int | None) -> Graph:
        importer = Importer(example)
        try:
            outputs = read(importer)
        except (Error, *MALFORMED):
            importer.refuse_unsupported()
            raise
        importer.refuse_unsupported()
        return importer.finish(outputs)

    try:
        return attempt(None)
    except _TooSmallError as short:
        try:
            return attempt(short.args[0])
        except Error:
            return attempt(0)
