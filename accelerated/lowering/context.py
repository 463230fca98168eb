"""The context of a lowering: its operands, memory for its results, tuning, and its dispatches."""

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from texeltwin.accelerated.kernels.dispatch import Access, Dispatch, words_of
from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.lowering.profile import Profile
from texeltwin.accelerated.vulkan.limits import Limits
from texeltwin.accelerated.vulkan.memory import Buffer, Resource
from texeltwin.reference.dtypes import Array, Shape
from texeltwin.reference.errors import LimitError
from texeltwin.reference.graph import Graph, Metas, Node, Placement
from texeltwin.reference.op import Meta
from texeltwin.reference.protocol import Options

ANYWHERE, ANY_BUFFER = Placement(), Placement("buffer")
# A generic kernel keeps the loops over lanes that a specialized one unrolls.
_GENERIC_LOOPS = 10


class Prepack(NamedTuple):
    """How a shader rearranges a constant on its way to the device."""

    sizes: Shape
    # The method and the groups, by which the judge repeats it in NumPy.
    method: tuple[str, int]
    # Dispatches the shader, given the source and the target.
    fill: Callable[["Context", Tensor, Tensor], object]


class Constant(NamedTuple):
    """An array to put on the device, once for each key."""

    key: Hashable
    # The graph value that it comes from.
    name: str
    data: Callable[[], Array]
    placement: Placement
    prepack: Prepack | None = None


class Compiler(Protocol):
    """What a Context needs from the layer above. `time` is a node's place in the run."""

    graph: Graph
    options: Options
    limits: Limits
    profile: Profile
    # Of every value, at the present shapes.
    metas: Metas
    # The tuning choices, which last from one shape to the next.
    choices: dict[Hashable, Any]

    def value(self, name: str, placement: Placement) -> Tensor: ...
    def constant(self, wanted: Constant) -> Tensor: ...
    def result(self, name: str, order: Shape, time: int) -> Tensor: ...
    def scratch(self, key: Hashable, meta: Meta, placement: Placement, order: Shape) -> Tensor: ...
    def keep_alive(self, resources: Iterable[Resource | None], time: int) -> None: ...

    def failure(self, message: str) -> tuple[Buffer, int]:
        """Where a shader reports bad data, and the number that stands for this message."""


class Context:
    """For lowering one node and those fused after it, or one upload or download.

    `name` is the value that they give. Contexts with the same `site` share their kernels.
    """

    def __init__(
        self,
        compiler: Compiler,
        name: str,
        nodes: Sequence[Node] = (),
        time: int = 0,
        site: str = "",
    ) -> None:
        self._compiler, self._name, self._time, self._site = compiler, name, time, site or name
        self.nodes, self.limits, self.profile = nodes, compiler.limits, compiler.profile
        self.constants, self.metas = compiler.graph.constants, compiler.metas
        # Uploads a Constant, and gives its tensor.
        self.constant = compiler.constant
        self.dispatches: list[Dispatch] = []
        options = compiler.options
        self.checked = options.poison
        self.specialized = options.specialized is None or name in options.specialized
        # A power of two, since kernels divide their workgroups by halving.
        self.max_workgroup = 1 << self.limits.invocations.bit_length() - 1
        if not self.specialized:
            # Generic kernels meet small tensors. A few subgroups are enough to show a race.
            self.max_workgroup = min(self.max_workgroup, 4 * max(self.profile.subgroup, 8))
        self.workgroup = min(self.max_workgroup, 128)
        self._variant = options.variants.get(nodes[0].output) if nodes else None

    @property
    def node(self) -> Node:
        return self.nodes[0]

    @property
    def meta(self) -> Meta:
        """The shape and dtype of the result."""
        meta: Meta = self.metas[self._name]
        return meta

    @property
    def max_loops(self) -> int:
        """The most iterations for a kernel's main loop, leaving a share for its other loops."""
        share = self.limits.loop_iterations // (1 if self.specialized else _GENERIC_LOOPS)
        return max(share - 1000, 1)

    def operand(self, i: int, node: Node | None = None, placement: Placement = ANYWHERE) -> Tensor:
        """A tensor, a number or an absent operand. `placement` applies if it is a constant."""
        node = node or self.node
        operand = node.inputs[i]
        if isinstance(operand, str):
            if isinstance(self.metas[operand], Meta):
                return self._compiler.value(operand, placement)
            operand = self.metas[operand]
        assert not isinstance(operand, str)
        return Tensor.literal(operand, node.working_dtype(self.metas))

    def operands(self) -> list[Tensor]:
        return [self.operand(i) for i in range(len(self.node.inputs))]

    def result(self, order: Shape = ()) -> Tensor:
        """Memory for the result. `order` is the dim order to use if the user chose none."""
        return self._compiler.result(self._name, order, self._time)

    def scratch(
        self,
        label: str,
        sizes: Shape,
        dtype: str,
        placement: Placement = ANY_BUFFER,
        order: Shape = (),
    ) -> Tensor:
        """Memory that only this context's dispatches use."""
        key = (self._site, label, dtype, len(sizes))
        tensor = self._compiler.scratch(key, Meta(sizes, dtype), placement, order)
        self._compiler.keep_alive([tensor.memory], self._time)
        return tensor

    def choose[T](self, label: str, options: Sequence[T], best: Callable[[], T]) -> T:
        """Pick among ways that are all correct: `best()`, or the option that a test asks for."""
        if self._variant is None:
            return self.remember(label, best)
        self._variant, digit = divmod(self._variant, len(options))
        return options[digit]

    def remember[T](self, label: str, compute: Callable[[], T]) -> T:
        """What `compute` gave at the largest shapes, so that the others need no new kernel."""
        key, known = (self._site, label, len(self.dispatches)), self._compiler.choices
        if key not in known:
            known[key] = compute()
        answer: T = known[key]
        return answer

    def always(self, label: str, fact: bool) -> bool:
        """Whether a fact has held at every shape so far, so its kernel changes at most once."""
        key, known = (self._site, label, len(self.dispatches)), self._compiler.choices
        fact = known[key] = fact and known.get(key, True)
        return fact

    @contextmanager
    def iteration(self) -> Iterator["Context"]:
        """A context for one iteration of a loop. All iterations share their choices and kernels."""
        part = copy.copy(self)
        part.dispatches = []
        yield part
        self.dispatches += part.dispatches

    def dispatch(
        self,
        shader: str,
        workgroups: int,
        y: Access,
        inputs: Mapping[str, Access],
        params: dict[str, Any],
        *,
        loops: int = 0,
        failure: str = "",
        site: Hashable = None,
        **defines: Any,
    ) -> None:
        """Run a shader that writes `y`.

        `loops` is how many iterations one thread may make. `failure` is the error message for when
        the shader reports bad data. Dispatches that name the same `site` share a kernel.
        """
        if not workgroups:
            return
        if loops > self.max_loops:
            raise LimitError(
                f"{self.node.label}: needs {loops} loop iterations in one thread, and only "
                f"{self.max_loops} are safe on this driver"
            )
        status = None
        if failure:
            status, params["failure"] = self._compiler.failure(f"{self.node.label}: {failure}")
        if self.checked and self.nodes:
            y = y._replace(poisons_padding=True)
        defines.setdefault("WORKGROUP", self.workgroup)
        accesses = {"y": y, **inputs}
        resources = tuple([x.tensor.memory for x in accesses.values()])
        self._compiler.keep_alive(resources, self._time)
        self.dispatches.append(
            Dispatch(
                resources,
                shader,
                workgroups,
                accesses,
                params,
                words_of([*accesses.values(), *params.values()]),
                tuple(defines.items()),
                site or (self._site, len(self.dispatches)),
                self.specialized,
                status,
            )
        )
