"""Rewrites a kernel's SPIR-V so that `checked.glsl` sees each access to its own arrays.

An index past a local array, or a race between two barriers, often gives the right answer on one
driver and a wrong one on the next. Working on SPIR-V reaches every such access, whatever macros the
source hides it in. Local variables also start as poison, since some drivers start them as zero.
"""

from array import array
from collections.abc import Iterator

# What the check for races takes of a workgroup's shared memory.
SHADOW_BYTES = 1024
# Opcodes.
_NAME, _INT, _VECTOR, _MATRIX, _ARRAY, _STRUCT, _POINTER, _CONSTANT = 5, 21, 23, 24, 28, 30, 32, 43
_FUNCTION, _CALL, _LOAD, _STORE, _ACCESS_CHAIN = 54, 57, 61, 62, 65
_EXTRACT_DYNAMIC, _INSERT_DYNAMIC, _BITCAST, _BARRIER = 77, 78, 124, 224
_FLOAT, _COMPOSITE, _VARIABLE = 22, 44, 59
_TYPES = {*range(19, 40), 4456}
# Others may start with a type too: those that set up the module, and those that name or decorate.
_ABOUT_TYPES = {*_TYPES, *range(2, 12), *range(14, 19), 71, 72}
# Storage classes.
_WORKGROUP, _PRIVATE, _LOCAL = 4, 6, 7
# NaN as a float, and as each of two halves.
_POISON = 0x7FC07FC0
_HEADER_WORDS, _BOUND = 5, 3

# An opcode, and then its operands.
Instruction = list[int]


def _instructions(words: "array[int]") -> Iterator[Instruction]:
    at = _HEADER_WORDS
    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        yield [opcode, *words[at + 1 : at + length]]
        at += length


class _Rewriter:
    def __init__(self, declarations: list[Instruction], bound: int) -> None:
        self.bound, self.declarations = bound, declarations
        self._types = {x[1]: x for x in declarations if x[0] in _TYPES}
        self._type_of = {x[2]: x[1] for x in declarations if self._gives_value(x)}
        self._values = {x[2]: x[3] for x in declarations if x[0] == _CONSTANT}
        self._int = next(name for name, x in self._types.items() if x == [_INT, name, 32, 1])
        names = ((x[1], array("I", x[2:]).tobytes()) for x in declarations if x[0] == _NAME)
        # A function's name is followed by its parameters' types.
        self.checks = {
            x.partition(b"(")[0]: i for i, x in names if x.startswith(b"watch_") and b"(" in x
        }
        self._constants: dict[int, int] = {}
        # For each pointer to an element of a shared array: the array's number, and the index.
        self._shared: dict[int, tuple[int, int]] = {}
        self._arrays: dict[int, int] = {}
        self._poisons: dict[int, int | None] = {}
        self.body: list[Instruction] = []
        # A variable has to come after the constant that it starts as.
        for x in [x for x in declarations if x[0] == _VARIABLE and x[3] == _PRIVATE]:
            self._poison_variable(x)
            declarations.remove(x)
            declarations.append(x)

    def _gives_value(self, x: Instruction) -> bool:
        return len(x) > 2 and x[0] not in _ABOUT_TYPES and x[1] in self._types

    def _fresh(self) -> int:
        self.bound += 1
        return self.bound - 1

    def _constant(self, value: int) -> int:
        if value not in self._constants:
            self._constants[value] = self._fresh()
            self.declarations.append([_CONSTANT, self._int, self._constants[value], value])
        return self._constants[value]

    def _poison(self, name: int) -> int | None:
        """A constant of this type, if it is made of 32-bit numbers."""
        if name not in self._poisons:
            kind, _, *parts = self._types[name]
            opcode, operands = _COMPOSITE, list[int | None]([None])
            if kind in (_INT, _FLOAT) and parts[0] == 32:
                opcode, operands = _CONSTANT, [_POISON]
            elif kind in (_ARRAY, _VECTOR, _MATRIX):
                operands = [self._poison(parts[0])] * self._length(name)
            self._poisons[name] = None
            if None not in operands:
                self._poisons[name] = result = self._fresh()
                self.declarations.append([opcode, name, result, *filter(None, operands)])
        return self._poisons[name]

    def _poison_variable(self, x: Instruction) -> None:
        if len(x) == 4 and (poison := self._poison(self._types[x[1]][3])):
            x.append(poison)

    def _length(self, name: int) -> int:
        kind, _, _, count = self._types[name]
        return self._values[count] if kind == _ARRAY else count

    def _emit(self, opcode: int, *operands: int) -> int:
        """An instruction that gives an int."""
        self.body.append([opcode, self._int, result := self._fresh(), *operands])
        return result

    def _within(self, index: int, length: int) -> int:
        if index in self._values:  # The compiler has checked it.
            return index
        signed = index if self._type_of[index] == self._int else self._emit(_BITCAST, index)
        return self._emit(_CALL, self.checks[b"watch_index"], signed, self._constant(length))

    def _check_chain(self, x: Instruction) -> None:
        _, _, storage, name = self._types[self._type_of[x[3]]]
        for at in range(4, len(x)) if storage in (_WORKGROUP, _PRIVATE, _LOCAL) else ():
            kind, _, *parts = self._types[name]
            if kind == _STRUCT:
                name = parts[self._values[x[at]]]
            elif kind in (_ARRAY, _VECTOR, _MATRIX):
                x[at], name = self._within(x[at], self._length(name)), parts[0]
        # Invocations may each own a part of an element, so only whole ones are followed.
        if storage == _WORKGROUP and len(x) == 5:
            index = self._constant(self._values[x[4]]) if x[4] in self._values else x[4]
            self._shared[x[2]] = self._arrays.setdefault(x[3], len(self._arrays)), index

    def _watch_shared(self, pointer: int, writes: bool) -> None:
        if pointer in self._shared and b"watch_shared" in self.checks:
            number, index = self._shared[pointer]
            arguments = self._constant(number), index, self._constant(writes)
            self._emit(_CALL, self.checks[b"watch_shared"], *arguments)

    def add(self, x: Instruction) -> None:
        if x[0] == _VARIABLE:
            self._poison_variable(x)
        elif x[0] == _ACCESS_CHAIN:
            self._check_chain(x)
        elif x[0] in (_EXTRACT_DYNAMIC, _INSERT_DYNAMIC):
            x[-1] = self._within(x[-1], self._length(self._type_of[x[3]]))
        elif x[0] in (_LOAD, _STORE):
            self._watch_shared(x[3] if x[0] == _LOAD else x[1], writes=x[0] == _STORE)
        elif x[0] == _BARRIER and b"watch_barrier" in self.checks:
            self._emit(_CALL, self.checks[b"watch_barrier"])
        if self._gives_value(x):
            self._type_of[x[2]] = x[1]
        self.body.append(x)


def instrumented(spirv: bytes) -> bytes:
    words = array("I", spirv)
    every = list(_instructions(words))
    start = next(i for i, x in enumerate(every) if x[0] == _FUNCTION)
    rewriter, is_check = _Rewriter(every[:start], words[_BOUND]), False
    for x in every[start:]:
        if x[0] == _FUNCTION:
            is_check = x[2] in rewriter.checks.values()
        if is_check:
            rewriter.body.append(x)
        else:
            rewriter.add(x)
    result = words[:_HEADER_WORDS]
    result[_BOUND] = rewriter.bound
    for opcode, *operands in (*rewriter.declarations, *rewriter.body):
        result.extend([len(operands) + 1 << 16 | opcode, *operands])
    return result.tobytes()
