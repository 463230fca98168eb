"""Runs a case on a backend and holds each result to the reference's bounds.

A backend that can be observed runs each step twice. In the observed run every dispatch is judged on
the inputs that the device really had, so errors do not pile up and the blame is exact. The
undisturbed run must then give the same outputs, which tests downloads, memory reuse and races. Any
other backend is held to bounds carried through the whole graph.
"""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from texeltwin.formats.case import Case
from texeltwin.fuzz.commands import faulty_commands
from texeltwin.fuzz.error_map import ErrorMap, bits_differ, of_memory, of_values
from texeltwin.fuzz.findings import Finding, Verdict
from texeltwin.reference.dtypes import Array, Shape, dtype_of
from texeltwin.reference.errors import (
    DataError,
    DeviceLostError,
    ShaderError,
    UnsupportedError,
    ValidationError,
)
from texeltwin.reference.estimate import Estimate
from texeltwin.reference.graph import Metas, Node, Placement
from texeltwin.reference.interpreter import Values, estimate, walk
from texeltwin.reference.layout import Layout
from texeltwin.reference.op import Meta
from texeltwin.reference.prepack import prepack_conv
from texeltwin.reference.protocol import (
    Arguments,
    Backend,
    Observable,
    Observation,
    Program,
)

Expected = tuple[list[Estimate], dict[str, Estimate]]
# Told of each observed result: its node, its memory, its elements and what they should be.
Listener = Callable[[Node, Observation, Array, Estimate], None]


class _FoundError(Exception):
    def __init__(self, finding: Finding, draw: Callable[[], ErrorMap] | None = None) -> None:
        self.finding, self.draw = finding, draw


def _position(layout: Layout, position: Shape) -> dict[str, Any]:
    return (
        {"texel": position[:3], "lane": position[3]}
        if layout.is_texture
        else {"offset": position[0]}
    )


def _first(wrong: Array) -> Shape:
    return tuple(map(int, np.unravel_index(int(np.argmax(wrong)), wrong.shape)))


class _Trial:
    def __init__(
        self, case: Case, program: Program, verdict: Verdict, listener: Listener | None
    ) -> None:
        self.graph, self.program, self.listener = case.graph, program, listener
        self.tally, self.limits = verdict.tally, case.options.limits
        self.watched = program if isinstance(program, Observable) else None
        self.layouts: dict[str, Layout] = {}
        self.nodes = {node.output: node for node in self.graph.nodes}
        self.state = self._start()

    def _start(self) -> dict[str, Estimate]:
        return {state.name: Estimate.exact(state.start) for state in self.graph.states}

    def reset(self) -> None:
        self.program.reset()
        self.state = self._start()

    def check_constants(self) -> None:
        for seen in self.watched.prepacked() if self.watched else ():
            constant = self.graph.constants[seen.name]
            if seen.prepacked:
                weight = constant if constant.ndim == 4 else constant[:, :, None]
                self._check_memory(seen, "prepack", prepack_conv(weight, *seen.prepacked))
                self.tally.coverage[f"prepack {seen.prepacked[0]}"] += 1
            else:
                self._check_memory(seen, "upload", seen.layout.pack(constant))

    def _blame(self, seen: Observation, op: str) -> dict[str, Any]:
        origin = self.nodes[seen.covers[0]].origin if seen.covers else ""
        shader = " then ".join(dict.fromkeys(seen.shaders))
        return {
            "op": op,
            "shader": shader,
            "value": seen.name,
            "origin": origin,
            "covers": seen.covers,
        }

    def _check_guards(self, seen: Observation, op: str) -> None:
        if not seen.prepacked:
            self.layouts[seen.name] = seen.layout
        for shader in seen.shaders:
            self.tally.coverage[f"shader {shader}"] += 1
        # The real device is more generous than a lowered limit, and would not object.
        limit = self.limits.get(seen.layout.storage.replace("texture", "image"))
        if limit and max(seen.layout.extents) > limit:
            message = f"a texture of {seen.layout.extents} is past the limit of {limit}"
            raise _FoundError(Finding("over limit", message, **self._blame(seen, op)))
        if seen.stray_write is not None:
            place = _position(seen.layout, seen.stray_write)
            message = f"memory outside the tensor's extents {seen.layout.extents} was written"
            raise _FoundError(Finding("stray write", message, **self._blame(seen, op), **place))

    def _check_reads(self, seen: Observation, op: str) -> None:
        """After the values, since a wrong one says more about the fault."""
        if seen.stray_read:
            message = "memory outside a tensor was read, though the result is right"
            raise _FoundError(Finding("stray read", message, **self._blame(seen, op)))

    def _check_memory(self, seen: Observation, op: str, expected: Array) -> None:
        """Bit for bit, padding included."""
        self._check_guards(seen, op)
        self._compare_bits(seen, op, expected)
        self._check_reads(seen, op)

    def _compare_bits(self, seen: Observation, op: str, expected: Array) -> None:
        got, layout = seen.memory, seen.layout
        self.tally.elements += got.size
        if got.tobytes() == expected.tobytes():
            return
        expected = expected.reshape(got.shape)
        wrong = bits_differ(got, expected)
        weight = self.graph.constants[seen.name].shape if seen.prepacked else None
        if wrong.any():
            at = _first(wrong)
            position = (*at[2::-1], *at[3:])
            raise _FoundError(
                Finding(
                    "wrong layout",
                    f"{wrong.sum()} of {wrong.size} stored elements differ from the NumPy packing",
                    **self._blame(seen, op),
                    **_position(layout, position),
                    index=None if seen.prepacked else layout.index_at(position),
                    got=got[at].item(),
                    expected=expected[at].item(),
                ),
                lambda: of_memory(got, expected, layout, weight),
            )

    def _compare(
        self,
        got: Array,
        expected: Estimate,
        message: str,
        blame: Callable[[], dict[str, Any]],
        layout: Layout | None = None,
    ) -> None:
        if got.shape != expected.value.shape:
            raise _FoundError(
                Finding("wrong shape", f"{got.shape}, not {expected.value.shape}", **blame())
            )
        accepted = expected.accepts(got)
        if not accepted.all():
            at = _first(~accepted)
            raise _FoundError(
                Finding(
                    "wrong value",
                    f"{(~accepted).sum()} of {accepted.size} elements {message}",
                    **blame(),
                    **(_position(layout, layout.position(at)) if layout else {}),
                    index=at,
                    got=got[at].item(),
                    expected=expected.value[at].item(),
                    bound=float(expected.error[at]),
                ),
                lambda: of_values(got, expected, layout),
            )

    def _count(self, expected: Estimate) -> None:
        self.tally.elements += expected.error.size
        self.tally.unjudged += int(np.count_nonzero(expected.error == np.inf))

    def _values(self, arguments: Arguments) -> Values[Estimate]:
        values = Values(self.graph, arguments, Estimate.exact)
        values.update(self.state)
        return values

    def _carried(self, arguments: Arguments, metas: Metas) -> Expected:
        return walk(self.graph, metas, self._values(arguments), estimate)

    def _observed(
        self, observations: Iterator[Observation], arguments: Arguments, metas: Metas
    ) -> Expected:
        given = {x.name: argument for x, argument in zip(self.graph.inputs, arguments)}
        seen = next(observations, None)
        while seen and seen.name in given:
            self._check_memory(seen, "upload", seen.layout.pack(np.asarray(given[seen.name])))
            seen = next(observations, None)

        def judge_node(node: Node, metas: Metas, values: Values[Estimate]) -> Estimate:
            nonlocal seen
            expected, dtype = estimate(node, metas, values), metas[node.output].dtype
            if not seen or seen.name != node.output:
                self.tally.coverage[f"op {node.op}"] += 1
                return expected
            own, head = seen, self.nodes[seen.covers[0]]
            self._check_guards(own, head.op)
            got = own.layout.unpack(own.memory)
            where = f"{own.layout.storage} {own.layout.packed_dim}"
            for covered in map(self.nodes.__getitem__, own.covers):
                self.tally.coverage[f"op {covered.op} {covered.working_dtype(metas)} {where}"] += 1
            self._count(expected)
            if self.listener:
                self.listener(node, own, got, expected)
            self._compare(
                got,
                expected,
                "are outside their bounds",
                lambda: self._blame(own, head.op),
                own.layout,
            )
            self._check_reads(own, head.op)
            self.tally.note_share(head.op, expected.share_used(got))
            seen = next(observations, None)
            return Estimate.exact(got.astype(dtype, copy=False))

        return walk(self.graph, metas, self._values(arguments), judge_node)

    def _check_outputs(
        self, outputs: Sequence[Array], expected: Sequence[Estimate], metas: Metas, message: str
    ) -> None:
        if len(outputs) != len(expected):
            raise _FoundError(
                Finding("wrong shape", f"{len(outputs)} outputs, not {len(expected)}")
            )
        for name, got, want in zip(self.graph.outputs, outputs, expected):
            node = self.nodes.get(name)
            blame: dict[str, Any] = {
                "op": "output" if self.watched or not node else node.op,
                "value": name,
            }
            if dtype_of(got) != metas[name].dtype:
                raise _FoundError(
                    Finding("wrong shape", f"dtype {got.dtype}, not {metas[name].dtype}", **blame)
                )
            self._compare(got, want, message, blame.copy)
            if node and not self.watched:
                self.tally.note_share(node.op, want.share_used(got))

    def run(self, arguments: Arguments, metas: Metas) -> None:
        self.tally.executions += 1
        try:
            self._run(arguments, metas)
        except DataError:
            try:
                self._carried(arguments, metas)
            except DataError as error:
                self._demand_error(arguments, error)
            else:
                raise

    def _demand_error(self, arguments: Arguments, expected: DataError) -> None:
        self.tally.coverage["invalid data"] += 1
        try:
            self.program.run(arguments)
        except DataError:
            return
        raise _FoundError(
            Finding(
                "wrong value",
                f"it gave a result where PyTorch raises: {expected}",
                op="invalid data",
            )
        )

    def _run(self, arguments: Arguments, metas: Metas) -> None:
        watched, outputs = self.watched, None
        if watched:
            # First where it can be, so that it does not find the right values left in memory.
            outputs = None if self.graph.states else self.program.run(arguments)
            expected, state = self._observed(watched.observe(arguments), arguments, metas)
            message = "differ from the observed run: suspect a download, memory reuse or a race"
        if not watched or not watched.repeatable:
            expected, state = self._carried(arguments, metas)
            message = "are outside the bounds carried through the graph"
        if not watched:
            self.tally.coverage.update(f"op {node.op}" for node in self.graph.nodes)
            for output in expected:
                self._count(output)
        self._check_outputs(outputs or self.program.run(arguments), expected, metas, message)
        self.state = state
        if watched and (finding := faulty_commands(watched.commands(), self.limits)):
            raise _FoundError(finding)


def _resizes(before: Metas, after: Metas) -> Iterator[str]:
    sizes = [
        pair
        for name, x in after.items()
        if isinstance(x, Meta)
        for pair in zip(before[name].shape, x.shape)
    ]
    if any(new < old for old, new in sizes):
        yield "resize shrink"
    if any(new > old for old, new in sizes):
        yield "resize regrow"


def judge(
    case: Case,
    backend: Backend,
    listener: Listener | None = None,
    show: Callable[[ErrorMap], object] | None = None,
) -> Verdict:
    """The case's first fault, if it has one. Only a shader that does not compile is an error.

    If the fault is a tensor with wrong elements, `show` is given its map.
    """
    verdict, trial, number, graph = Verdict(), None, 0, case.graph
    try:
        with closing(backend.compile(graph, case.options)) as program:
            trial = _Trial(case, program, verdict, listener)
            trial.check_constants()
            metas = graph.bounds
            for number, arguments in enumerate(case.steps):  # noqa: B007  The finding names it.
                if arguments is None:
                    trial.reset()
                    continue
                before, metas = metas, graph.infer(arguments)
                verdict.tally.coverage.update(_resizes(before, metas))
                trial.run(arguments, metas)
    except _FoundError as found:
        verdict.finding = found.finding
        if show and found.draw:
            show(found.draw())
    except UnsupportedError as error:
        verdict.unsupported, verdict.tally.unsupported = str(error), 1
        return verdict
    except ShaderError:
        raise
    except (DeviceLostError, ValidationError) as error:
        verdict.finding = Finding(
            "validation" if isinstance(error, ValidationError) else "device lost", str(error)
        )
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        verdict.finding = Finding(
            "raised", f"{type(error).__name__} in {frame.name}, line {frame.lineno}: {error}"
        )
    verdict.tally.graphs, verdict.tally.nodes = 1, len(graph.nodes)
    if verdict.finding:
        verdict.finding = replace(verdict.finding, step=number)
        layouts = trial.layouts if trial else {}
        verdict.placements = {
            name: Placement(x.storage, x.packed_dim, x.axis_map)
            for name, x in layouts.items()
            if x.packed_dim < 3
        }
    return verdict
