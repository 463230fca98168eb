"""Changes to a whole graph."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from texeltwin.reference.dtypes import FLOATS, dtype_of
from texeltwin.reference.errors import Error, UnsupportedError, require
from texeltwin.reference.graph import Graph, Metas, Node, Operand, Placement, State
from texeltwin.reference.inputs import Input
from texeltwin.reference.op import Meta
from texeltwin.reference.ops import OPS
from texeltwin.reference.precision import (
    FP16_MAX,
    fp32_nodes,
    makes_a_mask,
    saturated,
    with_fp16_numbers,
)

PRECISIONS = {"fp32": "float32", "fp16": "float16"}


def pruned(graph: Graph) -> Graph:
    """The graph without the nodes and constants that no output, state or guard depends on.

    A guard that reads a removed input is dropped too.
    """
    defined = {*(x.name for x in graph.inputs), *(node.output for node in graph.nodes)}
    guards = tuple(guard for guard in graph.guards if defined.issuperset(guard.needs))
    needed = {*graph.results, *(name for guard in guards for name in guard.needs)}
    nodes = []
    for node in reversed(graph.nodes):
        if node.output in needed:
            nodes.append(node)
            needed.update(node.needs)
    needed.update(x.name for x in (*graph.inputs, *graph.states))
    return replace(
        graph,
        nodes=tuple(reversed(nodes)),
        constants={name: x for name, x in graph.constants.items() if name in needed},
        placements={name: x for name, x in graph.placements.items() if name in needed},
        guards=guards,
    )


def without_unread_states(graph: Graph) -> Graph:
    """The graph without the states that no output depends on, in this run or a later one."""
    read: list[State] = []
    while True:
        used = pruned(replace(graph, states=tuple(read)))
        needed = {*used.results, *(name for node in used.nodes for name in node.needs)}
        if (found := [state for state in graph.states if state.name in needed]) == read:
            return used
        read = found


def extracted(
    graph: Graph, nodes: Sequence[Node], metas: Metas, placements: Mapping[str, Placement]
) -> Graph:
    """A graph of these nodes alone, at one run's shapes. Other nodes' results become its inputs."""

    def fixed(node: Node) -> Node:
        inputs = tuple(
            metas[x] if isinstance(x, str) and isinstance(metas[x], int) else x for x in node.inputs
        )
        return replace(node, inputs=inputs, attrs=node.attrs_in(metas))

    own = tuple(map(fixed, nodes))
    # Looked up by name, so that the cost does not grow with the rest of the graph.
    names = [x for node in own for x in (*node.needs, node.output)]
    constants = {x: graph.constants[x] for x in names if x in graph.constants}
    places = {x: place for x in names if (place := placements.get(x, graph.placements.get(x)))}
    known = {node.output for node in own} | constants.keys()
    read = dict.fromkeys(x for node in own for x in node.needs if x not in known)
    inputs = tuple(Input(name, metas[name].dtype, metas[name].shape) for name in read)
    return pruned(Graph(inputs, own, (own[-1].output,), constants, (), places))


class _Retyping:
    """Copies a graph's nodes, casting each one's operands to the dtype that it now computes in."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.nodes: list[Node] = []
        self.constants = {k: x for k, x in graph.constants.items() if dtype_of(x) not in FLOATS}
        self.placements = dict(graph.placements)
        # For each float tensor, the name of its copy in each dtype. The first is the original.
        self._forms: dict[str, dict[str, str]] = {}
        self._masks: set[str] = set()

    def is_float(self, name: Operand) -> bool:
        meta = self._graph.bounds[name] if isinstance(name, str) else None
        return isinstance(meta, Meta) and meta.dtype in FLOATS

    def define(self, name: str, dtype: str) -> None:
        if self.is_float(name):
            self._forms[name] = {dtype: name}

    def read(self, name: str, dtype: str) -> str:
        if not self.is_float(name):
            return name
        forms = self._forms.setdefault(name, {})
        if dtype not in forms:
            forms[dtype] = new = f"{name}:{dtype}" if forms else name
            if name in self._graph.constants:
                self.constants[new] = saturated(self._graph.constants[name], dtype)
            else:
                self._cast(name, new, dtype)
            if name in self.placements:
                self.placements[new] = self.placements[name]
        return forms[dtype]

    def _cast(self, name: str, new: str, dtype: str) -> None:
        if name in self._masks:
            self.nodes.append(Node("maximum", (name, -FP16_MAX), name := f"{name}:saturated"))
        self.nodes.append(Node("cast", (name,), new, {"dtype": dtype}))

    def add(self, node: Node, dtype: str, keeps_casts: bool) -> None:
        if node.op not in OPS:
            self.nodes.append(node)
            return
        declared = self._graph.bounds[node.output].dtype
        if dtype == "float16" and node.working_dtype(self._graph.bounds) == "float32":
            node = with_fp16_numbers(node)
        made = declared if keeps_casts and node.definition.converts else dtype
        if node.definition.converts and (own := self._forms.get(str(node.inputs[0]))):
            dtype = next(iter(own))  # It takes any dtype, so it needs no cast before it.
        is_mask = makes_a_mask(node) or not self._masks.isdisjoint(node.needs)
        if is_mask and made == declared == "float32" and keeps_casts:
            self._masks.add(node.output)
        inputs = tuple(self.read(x, dtype) if isinstance(x, str) else x for x in node.inputs)
        attrs = {**node.attrs, "dtype": made} if node.attrs.get("dtype") in FLOATS else node.attrs
        self.nodes.append(replace(node, inputs=inputs, attrs=attrs))
        self.define(node.output, made)


def in_precision(graph: Graph, precision: str | None, keep_fp32: Sequence[str] = ()) -> Graph:
    """The graph with its floats in one precision. Its inputs and outputs keep their dtypes.

    In fp16, the nodes that need fp32 keep it, as do the modules named in `keep_fp32`.
    """
    modules = [keep_fp32] if isinstance(keep_fp32, str) else keep_fp32
    require(not modules or precision == "fp16", "modules are kept in fp32 only with precision fp16")
    if precision is None:
        if graph.replaced_dtypes:
            raise UnsupportedError(
                f"the graph uses {' and '.join(graph.replaced_dtypes)}: "
                "set precision to fp32 or fp16 to say what to run it in"
            )
        return graph
    if precision not in PRECISIONS:
        raise Error(f"precision must be fp32 or fp16, not {precision!r}")
    dtype, typed = PRECISIONS[precision], _Retyping(graph)
    kept = fp32_nodes(graph, modules) if precision == "fp16" else set()
    # A state that is computed in fp32, such as a running sum, is stored so too.
    stored = {s.name: "float32" if s.next in kept else dtype for s in graph.states}
    for name, own in stored.items():
        typed.define(name, own)
    for x in graph.inputs:
        if isinstance(x, Input):
            typed.define(x.name, x.dtype)
    for node in graph.nodes:
        typed.add(node, "float32" if node.output in kept else dtype, node.output in kept)
    outputs = tuple(typed.read(x, graph.bounds[x].dtype) for x in graph.outputs)
    states = tuple(
        State(s.name, saturated(s.start, stored[s.name]), typed.read(s.next, stored[s.name]))
        for s in graph.states
    )
    return replace(
        graph,
        nodes=tuple(typed.nodes),
        outputs=outputs,
        constants=typed.constants,
        states=states,
        placements=typed.placements,
        replaced_dtypes=(),
    )
