"""A SPIR-V module as lists of words, for the passes that read or rewrite one."""

from array import array
from collections.abc import Iterable, Iterator, Sequence

# Opcodes.
NAME, INT, FLOAT, VECTOR, MATRIX, ARRAY, STRUCT = 5, 21, 22, 23, 24, 28, 30
CAPABILITY, CONSTANT, COMPOSITE, FUNCTION, CALL, VARIABLE, BITCAST = 17, 43, 44, 54, 57, 59, 124
_EXTENSION, _ENTRY_POINT, _EXECUTION_MODE = 10, 15, 16
TYPES = {*range(19, 40), 4456}
# Opcodes that give no value, though their first operand may look like a result type.
_ABOUT_TYPES = {*TYPES, *range(2, 12), *range(14, 19), 71, 72}
# SignedZeroInfNanPreserve, as a capability and as an execution mode.
_CAN_PRESERVE, _PRESERVES = 4466, 4461
_HEADER_WORDS, _BOUND = 5, 3

# An opcode, and then its operands.
Instruction = list[int]


def instructions(spirv: bytes) -> Iterator[Instruction]:
    words, at = memoryview(spirv).cast("I"), _HEADER_WORDS
    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        if not 0 < length <= len(words) - at:
            raise ValueError("an instruction is cut short")
        yield [opcode, *words[at + 1 : at + length]]
        at += length


def text_of(words: Sequence[int]) -> str:
    return array("I", words).tobytes().partition(b"\0")[0].decode()


def _encoded(every: Iterable[Instruction]) -> bytes:
    words = array("I")
    for opcode, *operands in every:
        words.extend([len(operands) + 1 << 16 | opcode, *operands])
    return words.tobytes()


def with_float_controls(spirv: bytes, widths: Sequence[int]) -> bytes:
    """Forbid the driver to assume that floats of these widths are never NaN, infinite or -0.

    GLSL can declare this for only one width.
    """
    header, start = [], 4 * _HEADER_WORDS
    for x in instructions(spirv):
        header.append(x)
        if x[0] == _ENTRY_POINT:
            break
    end = start + 4 * sum(map(len, header))
    modes = [[_EXECUTION_MODE, header[-1][2], _PRESERVES, width] for width in widths]
    extension = [_EXTENSION, *array("I", b"SPV_KHR_float_controls\0\0")]
    at = sum(x[0] == CAPABILITY for x in header)
    header[at:at] = [[CAPABILITY, _CAN_PRESERVE], extension]
    return spirv[:start] + _encoded(header + modes) + spirv[end:]


class Rewriter:
    """The base of a pass, whose `rewrite` adds each instruction, or a replacement, to `body`."""

    def __init__(self, spirv: bytes) -> None:
        every = list(instructions(spirv))
        start = next(i for i, x in enumerate(every) if x[0] == FUNCTION)
        self.declarations, self._code = every[:start], every[start:]
        self.body: list[Instruction] = []
        self._header = array("I", spirv[: 4 * _HEADER_WORDS])
        self.types = {x[1]: x for x in self.declarations if x[0] in TYPES}
        self.type_of = {
            x[2]: x[1]
            for x in every
            if len(x) > 2 and x[0] not in _ABOUT_TYPES and x[1] in self.types
        }
        self.int_type = self.find_type(INT, 32, 1)
        # A function's name is followed by its parameters' types.
        names = ((text_of(x[2:]), x[1]) for x in self.declarations if x[0] == NAME)
        self.functions = {name.partition("(")[0]: i for name, i in names if "(" in name}

    def find_type(self, opcode: int, *operands: int) -> int:
        return next(name for name, x in self.types.items() if x == [opcode, name, *operands])

    def fresh(self) -> int:
        self._header[_BOUND] += 1
        return self._header[_BOUND] - 1

    def emit(self, opcode: int, result_type: int, *operands: int) -> int:
        self.body.append([opcode, result_type, result := self.fresh(), *operands])
        return result

    def call(self, name: str, *arguments: int) -> int:
        """Emit a call of a GLSL function. Its parameters must be `const`, to pass by value."""
        function = self.functions[name]
        return self.emit(CALL, self.type_of[function], function, *arguments)

    def rewrite(self, x: Instruction) -> None:
        raise NotImplementedError

    def run(self, helpers: str) -> bytes:
        """The new module. Functions whose names start with `helpers` stay as they are."""
        kept = {i for name, i in self.functions.items() if name.startswith(helpers)}
        is_kept = False
        for x in self._code:
            if x[0] == FUNCTION:
                is_kept = x[2] in kept
            (self.body.append if is_kept else self.rewrite)(x)
        return self._header.tobytes() + _encoded([*self.declarations, *self.body])
