"""The instructions of a program's method, and a new program that holds some of them."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from texeltwin.formats.executorch.blob import call_label, tensor_size
from texeltwin.formats.executorch.edit.calls import BLOB_CALLS, BlobCalls, Calls, changed
from texeltwin.formats.executorch.flat import ALIGNMENT, Record
from texeltwin.formats.executorch.program import (
    LISTS_OF_VALUES,
    Address,
    address_of,
    delegate_label,
    kernel_arguments,
)
from texeltwin.formats.executorch.schemas import PROGRAM
from texeltwin.formats.executorch.segments import ProgramData, weights_in, with_segments
from texeltwin.formats.executorch.write import allocate, around_blob, planned_tensor
from texeltwin.reference.program_file import PROGRAM_SCOPE, ProgramFile, Site


class PlanCalls(Calls):
    def __init__(self, file: ProgramFile) -> None:
        self._data = ProgramData(memoryview(file.data), weights_in(file.weights))
        self._plan = plan = next(x for x in self._data.root.plans if x.name == file.method)
        self._entries = [x.value for x in plan.values]
        self._steps = [step.value for chain in plan.chains for step in chain.steps]
        # By the number of the instruction that calls it.
        self.blobs: dict[int, BlobCalls] = {}
        # A view of static shape has no instruction. It has the address of the value that it views.
        self._viewed: dict[int, int] = {}
        self.labels, self.reads, self.writes = [], [], []
        # An input that is not a tensor has the value that was traced, which the file holds.
        self.inputs = [x for x in plan.inputs if self._entries[x].kind == "Tensor"]
        holders: dict[Address | None, int] = {}
        written: set[int] = set()

        def write(values: Iterable[int]) -> None:
            for x in values:
                holders[address_of(self._entries[x])] = x
                written.add(x)

        def read(value: int) -> int:
            address = address_of(self._entries[value])
            if value not in written and address and address in holders:
                return self._viewed.setdefault(value, holders[address])
            return value

        write(self.inputs)
        for number, step in enumerate(self._steps):
            label, operands, results = self._parts(number, step)
            self.labels.append(label)
            self.reads.append(list(map(read, self._members(operands))))
            self.writes.append(list(results))
            write(results)
        for value in plan.outputs:
            read(value)

    def _parts(self, number: int, step: Record) -> tuple[str, Sequence[int], Sequence[int]]:
        """An instruction's label, operands and results."""
        if step.kind == "Kernel":
            name = self._plan.operators[step.index].name
            return call_label("kernel", number, name), *kernel_arguments(self._plan, step)
        if step.kind != "Delegate":
            is_move = step.kind == "Move"
            return step.kind, [step.source] if is_move else [], [step.target] if is_move else []
        delegate = self._plan.delegates[step.index]
        label = f"{delegate_label(delegate.id)}{step.index}"
        if delegate.id not in BLOB_CALLS:
            return label, step.args, []
        blob = BLOB_CALLS[delegate.id](self._data.blob(delegate), label, self._data.by_key)
        self.blobs[number] = blob
        return (
            label,
            [step.args[i] for i in blob.input_ends],
            [step.args[i] for i in blob.output_ends],
        )

    def _members(self, values: Iterable[int]) -> list[int]:
        entries = ((i, self._entries[i]) for i in values)
        members = (x for i, e in entries for x in (e.value if e.kind in LISTS_OF_VALUES else [i]))
        return [x for x in members if x != -1]

    def call_labels(
        self, scope: int = PROGRAM_SCOPE, kept: Sequence[int] | None = None
    ) -> list[str]:
        """The labels of these calls of a scope, with a delegate's own calls in its place."""
        if scope != PROGRAM_SCOPE:
            return [self.blobs[scope].labels[i] for i in kept or ()]
        numbers = range(len(self._steps)) if kept is None else kept
        own = (self.blobs[i].labels if i in self.blobs else [self.labels[i]] for i in numbers)
        return [label for labels in own for label in labels]

    def _copy(self, private: Collection[int]) -> Record:
        """A copy of the plan, with new memory for each `private` value and its views."""
        plan = changed(self._plan, values=[Record(value=changed(x)) for x in self._entries])
        for tensor in (plan.values[x].value for x in private if self._entries[x].kind == "Tensor"):
            allocate(plan, tensor)
        for view, value in self._viewed.items():
            plan.values[view].value.allocation = plan.values[value].value.allocation
        return plan

    def _encode(
        self, plan: Record, kept: Sequence[int], shown: Mapping[int, Mapping[int, int]] = {}
    ) -> bytes:
        """A program that needs no other file. `shown` gives, by instruction, a blob's further
        outputs, each with the value of the plan that is to hold it."""
        steps, blobs, plan.delegates = [], [], []
        for number in kept:
            step = self._steps[number]
            if step.kind == "Delegate":
                delegate, extra = self._plan.delegates[step.index], shown.get(number, {})
                if blob := self.blobs.get(number):
                    outputs = {**blob.output_ends, **dict(enumerate(extra, len(step.args)))}
                    blobs.append(
                        blob.encode(range(len(blob.labels)), blob.input_ends, outputs, extra)
                    )
                else:
                    blobs.append(bytes(self._data.blob(delegate)))
                plan.delegates.append(
                    changed(delegate, blob=Record(in_segment=1, index=len(blobs)))
                )
                step = changed(step, index=len(blobs) - 1, args=[*step.args, *extra.values()])
            steps += [] if step.kind == "Free" else [step]
        plan.chains = [Record(inputs=[], outputs=[], steps=[Record(value=x) for x in steps])]
        data, offsets = self._gather_constants(plan, steps)
        table = Record(segment=0, offsets=offsets)
        root = Record(
            version=self._data.root.version, plans=[plan], constants=table, mutable=[table]
        )
        return with_segments(PROGRAM, root, [data, *blobs])

    def _gather_constants(self, plan: Record, steps: Sequence[Record]) -> tuple[bytes, list[int]]:
        """The stored elements of the tensors that are in use, and where each starts."""
        arguments = [
            x for step in steps for x in (step.args if step.kind != "Move" else [step.source])
        ]
        used = {*plan.outputs, *self._members(x for x in arguments if x < len(self._entries))}
        data, offsets = bytearray(ALIGNMENT), [0]
        for index, entry in enumerate(self._entries):
            if entry.kind != "Tensor":
                continue
            tensor, stored = plan.values[index].value, None
            if index in used or entry.allocation:  # Another value may be a view of a buffer.
                stored = self._data.tensor_bytes(entry)
            tensor.data, tensor.extra = 0 if stored is None else len(offsets), None
            if stored is not None:
                offsets.append(len(data))
                data += stored[: tensor_size(entry)]
                data += bytes(ALIGNMENT + -len(data) % ALIGNMENT)
        return bytes(data), offsets

    def with_outputs(self, sites: Sequence[Site]) -> bytes:
        plan = self._copy([x.number for x in sites if x.scope == PROGRAM_SCOPE])
        plan.outputs, shown = list(plan.outputs), dict[int, dict[int, int]]()
        for scope, value in sites:
            if scope != PROGRAM_SCOPE:
                holder = planned_tensor(plan, self.blobs[scope].meta(value), dynamic=True)
                value = shown.setdefault(scope, {}).setdefault(value, holder)
            plan.outputs.append(value)
        return self._encode(plan, range(len(self._steps)), shown)

    def program_of(
        self,
        scope: int,
        kept: Sequence[int],
        inputs: Sequence[int],
        outputs: Sequence[int],
        private: Collection[int],
    ) -> bytes:
        """A program of these calls of one scope. `private` values get memory of their own."""
        if scope == PROGRAM_SCOPE:
            return self._encode(changed(self._copy(private), inputs=inputs, outputs=outputs), kept)
        blob, step = self.blobs[scope], self._steps[scope]
        ends = dict(enumerate(inputs)), dict(enumerate(outputs, len(inputs)))
        dynamic = any(getattr(self._entries[x], "dynamic", False) for x in step.args)
        return around_blob(
            blob.encode(kept, *ends, private),
            self._plan.delegates[step.index],
            [blob.meta(x) for x in inputs],
            [blob.meta(x) for x in outputs],
            dynamic,
        )
