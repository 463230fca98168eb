"""Judges a backend that shows its memory: each dispatch on the inputs that it really had."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from texeltwin.formats.case import Case
from texeltwin.fuzz.judge.barriers import faulty_commands
from texeltwin.fuzz.judge.comparison import Comparer, first_of
from texeltwin.fuzz.judge.device_fault import as_written, blame_device
from texeltwin.fuzz.judge.outputs import OutputJudge
from texeltwin.fuzz.judge.placement import require_as_asked
from texeltwin.fuzz.judge.under_test import ProgramUnderTest, same_bits
from texeltwin.fuzz.verdicts.error_map import bits_differ, of_memory
from texeltwin.fuzz.verdicts.finding import Finding, FoundError, Kind, place_of
from texeltwin.reference.dtypes import Array
from texeltwin.reference.estimate import Estimate
from texeltwin.reference.graph import Metas, Node
from texeltwin.reference.interpreter import Estimates, Expected, Values, run_with_bounds
from texeltwin.reference.prepack import prepack_conv
from texeltwin.reference.protocol import Arguments, Hazard, Observation

_HAZARDS = {
    Hazard.STRAY_READ: (Kind.STRAY_READ, "memory outside a tensor was read"),
    Hazard.OVERRUN: (Kind.OVERRUN, "a kernel indexed past one of its own arrays or vectors"),
    Hazard.RACE: (Kind.RACE, "two invocations met in shared memory with no barrier between"),
}


class Observer:
    def __init__(
        self, case: Case, program: ProgramUnderTest, comparer: Comparer, outputs: OutputJudge
    ) -> None:
        self._graph, self._options, self._step_count = case.graph, case.options, len(case.steps)
        self._comparer, self._outputs, self._copy = comparer, outputs, program.copied
        self._tally, comparer.is_observed = comparer.verdict.tally, True
        # The latest observation of each value, without its memory.
        self.seen: dict[str, Observation] = {}

    def check_constants(self, observations: Iterator[Observation]) -> None:
        for seen in observations:
            constant = self._graph.constants[seen.name]
            if seen.prepacked:
                weight = constant if constant.ndim == 4 else constant[:, :, None]
                self._check_memory(seen, "prepack", prepack_conv(weight, *seen.prepacked))
                self._tally.coverage.prepacks[seen.prepacked[0]] += 1
            else:
                self._check_memory(seen, "upload", seen.layout.pack(constant))

    def run(
        self, program: ProgramUnderTest, arguments: Arguments, metas: Metas, state: Estimates
    ) -> Estimates:
        """Judge an observed run, hold undisturbed runs to it, and give the next state."""
        message = "differ from the observed run: suspect a download, memory reuse or a race"
        # An undisturbed run goes first if it can, so that it finds no right values left in memory.
        runs = [program.run(arguments)] if program.repeatable and not self._graph.states else []
        observed, after = self._judge_nodes(program.observe(arguments), arguments, metas, state)
        if program.repeatable:
            # A case of one step runs twice, for a backend that goes wrong only the second time.
            is_only_step = self._step_count == 1 and self._comparer.is_asked
            runs += [program.run(arguments)] if not runs or is_only_step else []
            for outputs in runs:
                self._comparer.require_outputs(outputs, observed, metas, message)
        else:
            after = self._outputs.run(program, arguments, metas, state, [x.value for x in observed])
        if finding := faulty_commands(program.commands(), self._options.limits):
            raise FoundError(finding)
        return after

    def _check_guards(self, seen: Observation, blame: dict[str, Any]) -> None:
        """Check where the tensor is stored, and that the poison around it is intact."""
        self._tally.coverage.shaders.update(seen.shaders)
        if not seen.prepacked:
            self.seen[seen.name] = replace(seen, memory=np.empty(0))
            require_as_asked(seen.name, seen.layout, self._graph, self._options)
        # The real device is more generous than a lowered limit, and would not object.
        limit = self._options.limits.get(seen.layout.storage.replace("texture", "image"))
        if limit and max(seen.layout.extents) > limit:
            message = f"a texture of {seen.layout.extents} is past the limit of {limit}"
            raise FoundError(Finding(Kind.OVER_LIMIT, message, **blame))
        if seen.stray_write is not None:
            place = place_of(seen.stray_write)
            message = f"memory outside the tensor's extents {seen.layout.extents} was written"
            raise FoundError(Finding(Kind.STRAY_WRITE, message, **blame, **place))

    def _check_hazards(self, seen: Observation, blame: dict[str, Any]) -> None:
        """Hazards are checked after the values, since a wrong value says more about the fault."""
        for hazard in seen.hazards:
            kind, message = _HAZARDS[hazard]
            raise FoundError(Finding(kind, f"{message}, though the result is right", **blame))

    def _check_memory(self, seen: Observation, op: str, expected: Array) -> None:
        """Compare an upload or a prepacked weight bit for bit, padding included."""
        blame = {"op": op, "shader": seen.label, "value": seen.name}
        self._check_guards(seen, blame)
        self._tally.stored += seen.memory.size
        self._compare_bits(seen, blame, expected.reshape(seen.memory.shape))
        self._check_hazards(seen, blame)

    def _compare_bits(self, seen: Observation, blame: dict[str, Any], expected: Array) -> None:
        got, layout = seen.memory, seen.layout
        if same_bits(got, expected) or not (wrong := bits_differ(got, expected)).any():
            return
        weight = self._graph.constants[seen.name].shape if seen.prepacked else None
        at = first_of(wrong)
        position = (*at[2::-1], *at[3:])
        error = FoundError(
            Finding(
                Kind.WRONG_LAYOUT,
                f"{wrong.sum()} of {wrong.size} stored elements differ from the NumPy packing",
                **blame,
                **place_of(position),
                index=None if seen.prepacked else layout.index_at(position),
                got=got[at].item(),
                expected=expected[at].item(),
            ),
            lambda: of_memory(got, expected, layout, weight),
        )
        blame_device(error, self._copy, layout, expected, wrong)
        raise error

    def _judge_nodes(
        self,
        observations: Iterator[Observation],
        arguments: Arguments,
        metas: Metas,
        state: Estimates,
    ) -> Expected:
        """Judge each node, and give the outputs and the next state as the device had them."""
        given = {x.name: argument for x, argument in zip(self._graph.inputs, arguments)}
        comparer, coverage = self._comparer, self._tally.coverage
        seen = next(observations, None)
        while seen and seen.name in given:
            self._check_memory(seen, "upload", seen.layout.pack(np.asarray(given[seen.name])))
            seen = next(observations, None)

        def judge_node(node: Node, metas: Metas, values: Values[Estimate]) -> Estimate:
            nonlocal seen
            expected, dtype = (
                comparer.arithmetic.estimate(node, metas, values),
                metas[node.output].dtype,
            )
            if not seen or seen.name != node.output:
                coverage.ops[node.op] += 1
                return expected
            blame, where = comparer.blame(seen.name, seen), seen.layout
            self._check_guards(seen, blame)
            got = where.unpack(seen.memory)
            for x in map(comparer.nodes.__getitem__, seen.covers):
                key = x.op, x.working_dtype(metas), where.storage, where.packed_dim
                coverage.combinations[key] += 1
            try:
                comparer.judge_node(node, metas, values, got, expected, seen)
            except FoundError as error:
                if got.shape == expected.value.shape:
                    right, wrong = as_written(where, expected.value, dtype), ~expected.accepts(got)
                    blame_device(error, self._copy, where, right, where.pack(wrong))
                raise
            self._check_hazards(seen, blame)
            seen = next(observations, None)
            return Estimate.exact(got.astype(dtype, copy=False))

        return run_with_bounds(self._graph, arguments, state, metas, judge_node)
