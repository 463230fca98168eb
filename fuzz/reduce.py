"""Smaller cases made from a failing one, by what the judge said of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from texeltwin.formats.case import Case, dumps
from texeltwin.fuzz.findings import Verdict
from texeltwin.reference.dtypes import Array, dtype_of
from texeltwin.reference.errors import DataError
from texeltwin.reference.graph import Graph, Node, Placement
from texeltwin.reference.inputs import Input
from texeltwin.reference.interpreter import Values, evaluate, walk
from texeltwin.reference.ops import OPS
from texeltwin.reference.protocol import Arguments
from texeltwin.reference.rewrite import pruned


def size(case: Case) -> tuple[int, int, int]:
    """Smaller is simpler: by nodes, then runs, then elements."""
    arrays = [*case.graph.constants.values(), *(x for step in case.steps for x in step or ())]
    return len(case.graph.nodes), len(case.steps), sum(np.size(x) for x in arrays)


def _only(case: Case, name: str, steps: Sequence[Arguments | None]) -> Case:
    """Just what one value needs."""
    graph = pruned(replace(case.graph, outputs=(name,)))
    needed = {*graph.results, *(name for node in graph.nodes for name in node.needs)}
    kept = [i for i, x in enumerate(graph.inputs) if x.name in needed]
    graph = pruned(replace(graph, inputs=tuple(graph.inputs[i] for i in kept)))
    return Case(graph, case.options, tuple(step and [step[i] for i in kept] for step in steps))


def cut(
    case: Case, nodes: Sequence[Node], arguments: Arguments, placements: Mapping[str, Placement]
) -> Case:
    """These nodes alone, at the shapes of one run, fed with the reference's values."""
    graph, metas = case.graph, case.graph.infer(arguments)
    made = {node.output for node in nodes}
    read = dict.fromkeys(x for node in nodes for x in node.inputs if isinstance(x, str))
    outside = [name for name in read if name not in made and not isinstance(metas[name], int)]
    fed = tuple(name for name in outside if name not in graph.constants)
    values: Values[Array] = Values(graph, arguments, np.asarray)
    values.update({state.name: state.start for state in graph.states})
    data, _ = walk(pruned(replace(graph, outputs=fed, states=())), metas, values, evaluate)

    def fixed(node: Node) -> Node:
        inputs = tuple(
            metas[x] if isinstance(x, str) and isinstance(metas[x], int) else x for x in node.inputs
        )
        return replace(node, inputs=inputs, attrs=node.attrs_in(metas))

    inputs = tuple(Input(name, dtype_of(x), x.shape) for name, x in zip(fed, data))
    alone = Graph(
        inputs,
        tuple(map(fixed, nodes)),
        (nodes[-1].output,),
        graph.constants,
        (),
        {**graph.placements, **placements},
    )
    return Case(pruned(alone), case.options, ([x.copy() for x in data],))


def candidates(case: Case, verdict: Verdict) -> Iterator[Case]:
    """The most promising first. Each must be judged again, since it may not fail."""
    finding, graph = verdict.finding, case.graph
    assert finding
    arguments = case.steps[finding.step] if case.steps else None
    nodes = [node for node in graph.nodes if node.op in OPS]
    # A crash, or a backend that cannot be observed, names no node: any one may do it alone.
    suspects = (
        [[node for node in nodes if node.output in finding.covers]]
        if finding.covers
        else [[node] for node in nodes]
    )
    for guilty in suspects if arguments is not None and len(graph.nodes) > 1 else ():
        try:
            yield cut(case, guilty, arguments or (), verdict.placements)
        except DataError:
            break
    if finding.value in graph.bounds:
        yield _only(case, finding.value, [arguments])
        yield _only(case, finding.value, case.steps[: finding.step + 1])


class Smallest:
    """The simplest case yet that fails for one cause."""

    def __init__(self, case: Case, verdict: Verdict, judge: Callable[[Case], Verdict]) -> None:
        assert verdict.finding
        self.case, self.verdict, self.repeated = case, verdict, False
        self._cause, self._judge = verdict.finding.cause, judge
        self._known: dict[int, bool] = {}

    def still_fails(self, case: Case) -> bool:
        # Many different draws give one case.
        key = hash(dumps(case))
        if key not in self._known:
            verdict = self._judge(case)
            self._known[key] = bool(verdict.finding and verdict.finding.cause == self._cause)
            self.repeated |= self._known[key]
            if self._known[key] and size(case) <= size(self.case):
                self.case, self.verdict = case, verdict
        return self._known[key]

    def cut_down(self) -> None:
        for case in candidates(self.case, self.verdict):
            if size(case) < size(self.case) and self.still_fails(case):
                return
