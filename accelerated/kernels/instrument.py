"""Rewrites a kernel's SPIR-V so that `checked.glsl` sees each access to its own arrays.

An index past a local array, or a race between two barriers, often gives the right answer on one
driver and a wrong one on the next. Working on SPIR-V reaches every such access, whatever macros the
source hides it in. Local variables also start as poison, since some drivers start them as zero.
"""

from texeltwin.accelerated.kernels import spirv
from texeltwin.accelerated.kernels.spirv import Instruction, Rewriter

# The shared memory that the race detector takes in each workgroup.
SHADOW_BYTES = 1024
# Opcodes.
_LOAD, _STORE, _ACCESS_CHAIN, _EXTRACT_DYNAMIC, _INSERT_DYNAMIC, _BARRIER = 61, 62, 65, 77, 78, 224
# Storage classes.
_WORKGROUP, _PRIVATE, _LOCAL = 4, 6, 7
# NaN as a float, and as each of two halves.
_POISON = 0x7FC07FC0


class _Instrumenter(Rewriter):
    def __init__(self, code: bytes) -> None:
        super().__init__(code)
        self._values = {x[2]: x[3] for x in self.declarations if x[0] == spirv.CONSTANT}
        self._constants: dict[int, int] = {}
        # For each pointer to an element of a shared array: the array's number, and the index.
        self._shared: dict[int, tuple[int, int]] = {}
        self._arrays: dict[int, int] = {}
        self._poisons: dict[int, int | None] = {}
        # A variable has to come after the constant that it starts as.
        for x in [x for x in self.declarations if x[0] == spirv.VARIABLE and x[3] == _PRIVATE]:
            self._poison_variable(x)
            self.declarations.remove(x)
            self.declarations.append(x)

    def _constant(self, value: int) -> int:
        if value not in self._constants:
            self._constants[value] = self.fresh()
            self.declarations.append([spirv.CONSTANT, self.int_type, self._constants[value], value])
        return self._constants[value]

    def _poison(self, name: int) -> int | None:
        """The id of a NaN constant of this type, or None unless it is made of 32-bit numbers."""
        if name not in self._poisons:
            kind, _, *parts = self.types[name]
            opcode, operands = spirv.COMPOSITE, list[int | None]([None])
            if kind in (spirv.INT, spirv.FLOAT) and parts[0] == 32:
                opcode, operands = spirv.CONSTANT, [_POISON]
            elif kind in (spirv.ARRAY, spirv.VECTOR, spirv.MATRIX):
                operands = [self._poison(parts[0])] * self._length(name)
            self._poisons[name] = None
            if None not in operands:
                self._poisons[name] = result = self.fresh()
                self.declarations.append([opcode, name, result, *filter(None, operands)])
        return self._poisons[name]

    def _poison_variable(self, x: Instruction) -> None:
        if len(x) == 4 and (poison := self._poison(self.types[x[1]][3])):
            x.append(poison)

    def _length(self, name: int) -> int:
        kind, _, _, count = self.types[name]
        return self._values[count] if kind == spirv.ARRAY else count

    def _within(self, index: int, length: int) -> int:
        if index in self._values:  # The compiler has checked it.
            return index
        if self.type_of[index] != self.int_type:
            index = self.emit(spirv.BITCAST, self.int_type, index)
        return self.call("watch_index", index, self._constant(length))

    def _check_chain(self, x: Instruction) -> None:
        _, _, storage, name = self.types[self.type_of[x[3]]]
        for at in range(4, len(x)) if storage in (_WORKGROUP, _PRIVATE, _LOCAL) else ():
            kind, _, *parts = self.types[name]
            if kind == spirv.STRUCT:
                name = parts[self._values[x[at]]]
            elif kind in (spirv.ARRAY, spirv.VECTOR, spirv.MATRIX):
                x[at], name = self._within(x[at], self._length(name)), parts[0]
        # Threads may each own a part of an element, so only whole ones are followed.
        if storage == _WORKGROUP and len(x) == 5:
            index = self._constant(self._values[x[4]]) if x[4] in self._values else x[4]
            self._shared[x[2]] = self._arrays.setdefault(x[3], len(self._arrays)), index

    def _watch_shared(self, pointer: int, writes: bool) -> None:
        if pointer in self._shared and "watch_shared" in self.functions:
            number, index = self._shared[pointer]
            arguments = self._constant(number), index, self._constant(writes)
            self.call("watch_shared", *arguments)

    def rewrite(self, x: Instruction) -> None:
        if x[0] == spirv.VARIABLE:
            self._poison_variable(x)
        elif x[0] == _ACCESS_CHAIN:
            self._check_chain(x)
        elif x[0] in (_EXTRACT_DYNAMIC, _INSERT_DYNAMIC):
            x[-1] = self._within(x[-1], self._length(self.type_of[x[3]]))
        elif x[0] in (_LOAD, _STORE):
            self._watch_shared(x[3] if x[0] == _LOAD else x[1], writes=x[0] == _STORE)
        elif x[0] == _BARRIER and "watch_barrier" in self.functions:
            self.call("watch_barrier")
        self.body.append(x)


def instrumented(code: bytes) -> bytes:
    return _Instrumenter(code).run(helpers="watch_")
