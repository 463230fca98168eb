"""What a compute shader expects of its caller, read from its SPIR-V."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from texeltwin.accelerated.kernels.spirv import instructions, text_of
from texeltwin.reference.errors import ShaderError

MAGIC = b"\x03\x02\x23\x07"
# Opcodes.
_NAME, _MEMBER_NAME, _ENTRY_POINT, _EXECUTION_MODE = 5, 6, 15, 16
_BOOL, _INT, _FLOAT, _VECTOR, _IMAGE, _SAMPLED_IMAGE = 20, 21, 22, 23, 25, 27
_ARRAY, _STRUCT, _POINTER = 28, 30, 32
_CONSTANTS, _VARIABLE, _DECORATE, _MEMBER_DECORATE, _MODE_ID = range(41, 52), 59, 71, 72, 331
# Decorations.
_SPEC_ID, _BUFFER_BLOCK, _ARRAY_STRIDE, _BUILT_IN, _BINDING, _SET, _OFFSET = 1, 3, 6, 11, 33, 34, 35
# Storage classes, execution modes, an execution model and a built-in.
_UNIFORM, _PUSH_CONSTANT = 2, 9
_LOCAL_SIZE, _LOCAL_SIZE_ID, _COMPUTE, _WORKGROUP_SIZE = 17, 38, 5, 25
_STORAGES = {1: "texture_2d", 2: "texture_3d"}
# The dtypes that each image format holds. Format 0 is any.
_FORMATS = {
    1: ("float32",),
    2: ("float16",),
    21: ("int32",),
    22: ("int16",),
    23: ("int8",),
    32: ("uint8", "bool"),
}
_SAMPLED = {
    "f4": ("float32", "float16"),
    "i4": ("int32", "int16", "int8"),
    "u4": ("uint8", "bool"),
}


class Slot(NamedTuple):
    """Where a tensor is bound."""

    binding: int
    # The descriptor type, as in VK_DESCRIPTOR_TYPE_<kind>.
    kind: str
    storage: str
    # What an image can hold. A buffer may be read as anything.
    dtypes: tuple[str, ...] | None = None


class Field(NamedTuple):
    """A number, a vector or an array of those, in a block."""

    name: str
    # As NumPy spells it.
    scalar: str
    offsets: tuple[int, ...]


@dataclass
class Interface:
    """What a stripped shader leaves unnamed is `binding2`, `binding2.0`, `push.0`, `constant3`."""

    tensors: dict[str, Slot] = field(default_factory=dict)
    # By binding, with None for the push constants.
    blocks: dict[int | None, list[Field]] = field(default_factory=dict)
    # The id and scalar type of each specialization constant, other than the workgroup's sizes.
    constants: dict[str, tuple[int, str]] = field(default_factory=dict)
    # Along each axis: its size, and the id of the constant that sets it, if one does.
    workgroup: list[tuple[int, int | None]] = field(default_factory=list)


class _Module:
    def __init__(self, spirv: bytes) -> None:
        # Members are keyed by their struct's id and their place in it.
        self.names: dict[int | tuple[int, int], str] = {}
        self.marks: dict[int | tuple[int, int], dict[int, int]] = defaultdict(dict)
        self.types: dict[int, list[int]] = {}
        self.constants: dict[int, list[int]] = {}
        self.variables: list[list[int]] = []
        self.modes: dict[int, list[int]] = {}
        self.entries: list[tuple[int, str]] = []
        for opcode, *operands in instructions(spirv):
            self._note(opcode, operands)

    def _note(self, opcode: int, x: list[int]) -> None:
        if opcode == _NAME:
            self.names[x[0]] = text_of(x[1:])
        elif opcode == _MEMBER_NAME:
            self.names[x[0], x[1]] = text_of(x[2:])
        elif opcode == _DECORATE:
            self.marks[x[0]][x[1]] = x[-1]
        elif opcode == _MEMBER_DECORATE:
            self.marks[x[0], x[1]][x[2]] = x[-1]
        elif opcode == _ENTRY_POINT:
            self.entries.append((x[0], text_of(x[2:])))
        elif opcode in (_EXECUTION_MODE, _MODE_ID):
            self.modes[x[1]] = x[2:]
        elif _BOOL <= opcode <= _POINTER:
            self.types[x[0]] = [opcode, *x[1:]]
        elif opcode in _CONSTANTS:
            self.constants[x[1]] = [x[0], *x[2:]]
        elif opcode == _VARIABLE:
            self.variables.append(x[:3])

    def scalar(self, type_id: int) -> str:
        opcode, *x = self.types[type_id]
        if opcode == _BOOL:
            return "u4"
        return f"{'f' if opcode == _FLOAT else 'ui'[x[1]]}{x[0] // 8}"

    def fields(self, type_id: int, name: str, offset: int = 0) -> Iterator[Field]:
        opcode, *x = self.types[type_id]
        if opcode == _STRUCT:
            for i, member in enumerate(x):
                inner = f"{name}.{self.names.get((type_id, i)) or i}".lstrip(".")
                yield from self.fields(member, inner, offset + self.marks[type_id, i][_OFFSET])
        elif opcode in (_INT, _FLOAT):
            yield Field(name, self.scalar(type_id), (offset,))
        elif opcode in (_VECTOR, _ARRAY):
            is_array = opcode == _ARRAY
            count = self.constants[x[1]][1] if is_array else x[1]
            for item in self.fields(x[0], name, offset):
                step = self.marks[type_id][_ARRAY_STRIDE] if is_array else int(item.scalar[1])
                offsets = (at + i * step for i in range(count) for at in item.offsets)
                yield item._replace(offsets=tuple(offsets))
        else:
            raise ShaderError(f"{name} is not a number, a vector, an array or a struct")

    def image(self, type_id: int, binding: int) -> Slot:
        combined = self.types[type_id][0] == _SAMPLED_IMAGE
        opcode, *x = self.types[self.types[type_id][1] if combined else type_id]
        if opcode != _IMAGE or x[1] not in _STORAGES or x[3]:
            raise ShaderError(f"binding {binding} is not one buffer, or one 2-D or 3-D image")
        kind = "STORAGE_IMAGE" if x[5] == 2 else "SAMPLED_IMAGE"
        dtypes = _FORMATS.get(x[6], ()) if x[6] else _SAMPLED.get(self.scalar(x[0]), ())
        return Slot(
            binding, "COMBINED_IMAGE_SAMPLER" if combined else kind, _STORAGES[x[1]], dtypes
        )

    def workgroup(self) -> list[tuple[int, int | None]]:
        sizes = self.modes.get(_LOCAL_SIZE_ID)
        for key, (_, *parts) in self.constants.items():
            if self.marks[key].get(_BUILT_IN) == _WORKGROUP_SIZE:
                sizes = parts
        if sizes is None:
            return [(size, None) for size in self.modes[_LOCAL_SIZE]]
        return [(self.constants[x][1], self.marks[x].get(_SPEC_ID)) for x in sizes]

    def add_variable(self, interface: Interface, pointer: int, key: int, space: int) -> None:
        marks, type_id = self.marks[key], self.types[pointer][2]
        name, member = self.names.get(key, ""), self.names.get((type_id, 0))
        if space == _PUSH_CONSTANT:
            interface.blocks[None] = list(self.fields(type_id, name if member else "push"))
        if _BINDING not in marks:
            return
        binding = marks[_BINDING]
        if marks.get(_SET):
            raise ShaderError(f"binding {binding} is in set {marks[_SET]}, and only set 0 is bound")
        unnamed = f"binding{binding}"
        if self.types[type_id][0] != _STRUCT:
            interface.tensors[name or unnamed] = self.image(type_id, binding)
        elif space == _UNIFORM and _BUFFER_BLOCK not in self.marks[type_id]:
            interface.blocks[binding] = list(self.fields(type_id, name if member else unnamed))
        else:
            interface.tensors[name or member or unnamed] = Slot(binding, "STORAGE_BUFFER", "buffer")


def reflect(spirv: bytes) -> Interface:
    with contextlib.suppress(LookupError, TypeError, ValueError, RecursionError):
        module = _Module(spirv)
        if (_COMPUTE, "main") in module.entries:
            interface = Interface(workgroup=module.workgroup())
            for variable in module.variables:
                module.add_variable(interface, *variable)
            taken = {None, *(number for _, number in interface.workgroup)}
            for key, (type_id, *_) in module.constants.items():
                if (number := module.marks[key].get(_SPEC_ID)) is not None and number not in taken:
                    name = module.names.get(key) or f"constant{number}"
                    interface.constants[name] = (number, module.scalar(type_id))
            return interface
    raise ShaderError("it is damaged SPIR-V, or has no compute entry point named main")
