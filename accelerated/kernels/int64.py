"""Rewrites a kernel's SPIR-V for a device without shaderInt64, as many phones are.

Each 64-bit integer becomes a struct of two words, each vector of them an array, and each operation
a call into `int64.glsl`. So a kernel is written once, and gives every value exactly on any device.
"""

from texeltwin.accelerated.kernels import spirv
from texeltwin.accelerated.kernels.spirv import Instruction, Rewriter
from texeltwin.reference.errors import ShaderError

_INT64_CAPABILITY = 11
# Opcodes.
_EXTENDED, _SHUFFLE, _CONSTRUCT, _EXTRACT, _COPY, _SIGNED_CONVERT = 12, 79, 80, 81, 83, 114
# Those that work on any type: parameters, calls, loads, composites and phis.
_ANY_TYPE = {54, 55, 57, 61, _CONSTRUCT, _EXTRACT, 82, _COPY, 245}
# The function of int64.glsl for each opcode, and for each GLSL.std.450 instruction.
_CORE = {
    110: "from_float",
    111: "to_float",
    126: "negate",
    128: "add",
    130: "subtract",
    132: "multiply",
    134: "divide_unsigned",
    135: "divide",
    169: "select",
    170: "equal",
    171: "unequal",
    173: "greater",
    175: "at_least",
    177: "less",
    179: "at_most",
    195: "shift_right",
    197: "or",
    198: "xor",
    199: "and",
    200: "not",
}
_GLSL = {7: "sign", 39: "min", 42: "max"}


class _Emulator(Rewriter):
    def __init__(self, code: bytes) -> None:
        super().__init__(code)
        self._pair = self.find_type(spirv.VECTOR, self.int_type, 2)
        self._scalars = {x[1] for x in self.types.values() if x[0] == spirv.INT and x[2] == 64}
        self._vectors = {
            x[1] for x in self.types.values() if x[0] == spirv.VECTOR and x[2] in self._scalars
        }
        # The new types are made of these two, which therefore come first.
        first = [self.types[self.int_type], self.types[self._pair]]
        old = [
            x for x in self.declarations if x not in (*first, [spirv.CAPABILITY, _INT64_CAPABILITY])
        ]
        start = next(i for i, x in enumerate(old) if x[0] in spirv.TYPES)
        self.declarations = old[:start] + first
        for x in old[start:]:
            self.declarations.append(self._declaration(x))

    def _declare(self, opcode: int, result_type: int, *operands: int) -> int:
        self.declarations.append([opcode, result_type, result := self.fresh(), *operands])
        return result

    def _declaration(self, x: Instruction) -> Instruction:
        if x[0] == spirv.INT and x[1] in self._scalars:
            return [spirv.STRUCT, x[1], self._pair]
        if x[0] == spirv.VECTOR and x[1] in self._vectors:
            return [spirv.ARRAY, x[1], x[2], self._declare(spirv.CONSTANT, self.int_type, x[3])]
        if x[0] == spirv.CONSTANT and x[1] in self._scalars:
            words = [self._declare(spirv.CONSTANT, self.int_type, word) for word in x[3:]]
            return [spirv.COMPOSITE, x[1], x[2], self._declare(spirv.COMPOSITE, self._pair, *words)]
        return x

    def _is_wide(self, name: int | None) -> bool:
        return name in self._scalars or name in self._vectors

    def _lanes(self, value: int) -> list[int]:
        """The components of a vector, or a scalar itself."""
        kind, _, *parts = self.types[self.type_of[value]]
        if kind != spirv.VECTOR:
            return [value]
        lanes = [self.emit(_EXTRACT, parts[0], value, i) for i in range(parts[1])]
        self.type_of |= dict.fromkeys(lanes, parts[0])
        return lanes

    def _unwrapped(self, value: int) -> int:
        is_wide = self.type_of[value] in self._scalars
        return self.emit(_EXTRACT, self._pair, value, 0) if is_wide else value

    def _wrapped(self, value: int, result_type: int) -> int:
        return self.emit(_CONSTRUCT, result_type, value) if result_type in self._scalars else value

    def _function(self, x: Instruction) -> str:
        if x[0] == _SIGNED_CONVERT:
            return "int64_from_int" if self._is_wide(x[1]) else "int64_to_int"
        name = _GLSL.get(x[4]) if x[0] == _EXTENDED else _CORE.get(x[0])
        if not name:
            raise ShaderError(f"SPIR-V opcode {x[0]} on int64 needs a device with shaderInt64")
        return f"int64_{name}"

    def rewrite(self, x: Instruction) -> None:
        opcode, operands = x[0], x[5:] if x[0] == _EXTENDED else x[3:]
        gives_value = len(x) > 2 and self.type_of.get(x[2]) == x[1]
        values = operands[:2] if opcode == _SHUFFLE else operands
        is_wide = gives_value and any(map(self._is_wide, [x[1], *map(self.type_of.get, values)]))
        if opcode in _ANY_TYPE or not is_wide:
            self.body.append(x)
        elif opcode == _SHUFFLE:
            lanes = [lane for value in values for lane in self._lanes(value)]
            self.body.append([_CONSTRUCT, x[1], x[2], *(lanes[i] for i in operands[2:])])
        elif opcode == spirv.BITCAST and not {x[1], self.type_of[x[3]]} & self._vectors:
            self.body.append([_COPY, x[1], x[2], self._wrapped(self._unwrapped(x[3]), x[1])])
        else:
            is_vector, function = self.types[x[1]][0] == spirv.VECTOR, self._function(x)
            lane_type = self.types[x[1]][2] if is_vector else x[1]
            results = [
                self._wrapped(self.call(function, *map(self._unwrapped, arguments)), lane_type)
                for arguments in zip(*map(self._lanes, operands), strict=True)
            ]
            self.body.append([_CONSTRUCT if is_vector else _COPY, x[1], x[2], *results])


def emulated(code: bytes) -> bytes:
    return _Emulator(code).run(helpers="int64_")
