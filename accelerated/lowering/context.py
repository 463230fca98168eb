"""What a lowering works with, and the registry of lowerings.

A lowering turns one node into dispatches at the present shapes. It runs again for each new shape,
so there is no separate resize rule to go stale.
"""

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from texeltwin.accelerated.kernels.dispatch import Access, Dispatch, lanes, space, unit, words_of
from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.vulkan.memory import Use
from texeltwin.reference.dtypes import Shape
from texeltwin.reference.errors import LimitError
from texeltwin.reference.graph import Node, Placement
from texeltwin.reference.layout import MAX_RANK, ceil_div
from texeltwin.reference.op import Meta, registered

if TYPE_CHECKING:
    from texeltwin.accelerated.compiler.schedule import Scheduler

T = TypeVar("T")
Lowering = Callable[..., Tensor]
LOWERINGS: dict[str, Lowering] = {}
ANYWHERE, ANY_BUFFER = Placement(), Placement("buffer")
# A generic kernel keeps the loops over lanes that a specialized one unrolls.
_GENERIC_LOOPS = 10
# How many elements to write side by side while transposing.
_PATCH = 16


def lowers(*ops: str) -> Callable[[Lowering], Lowering]:
    """Register a function from a Step and a node's attributes to the node's result."""
    return registered(LOWERINGS, ops)


def _crossed_dims(y: Tensor, inputs: Iterable[Tensor]) -> list[int]:
    """The dims along which inputs lie that do not lie like `y`, if `y` divides into patches."""
    rank, dim = len(y.sizes), y.lane_dim
    if not (-dim <= rank < MAX_RANK and y.sizes[dim] and y.sizes[dim] % _PATCH == 0):
        return []
    return [
        rank + x.lane_dim for x in inputs if abs(x.strides[dim]) > 1 and -rank <= x.lane_dim != dim
    ]


@dataclass
class Step:
    """The work on one node and those fused after it, or on one upload or download."""

    scheduler: "Scheduler"
    # The value that it gives.
    name: str
    nodes: Sequence[Node] = ()
    # Where it comes in the run, which decides what its memory can be shared with.
    time: int = 0
    # Steps of one site share their kernels.
    site: str = ""
    dispatches: list[Dispatch] = field(default_factory=list)

    def __post_init__(self) -> None:
        options = self.scheduler.options
        self.limits = self.scheduler.limits
        self.specialized = options.specialized is None or self.name in options.specialized
        # Kernels divide their workgroups by halving.
        self.max_workgroup = 1 << self.limits.invocations.bit_length() - 1
        if not self.specialized:
            # Generic kernels meet small tensors. A few subgroups are enough to show a race.
            self.max_workgroup = min(self.max_workgroup, 4 * max(self.scheduler.subgroup, 8))
        self.workgroup = min(self.max_workgroup, 128)
        self.site = self.site or self.name
        self._variant = options.variants.get(self.nodes[0].output) if self.nodes else None

    @property
    def node(self) -> Node:
        return self.nodes[0]

    @property
    def meta(self) -> Meta:
        meta: Meta = self.scheduler.metas[self.name]
        return meta

    @property
    def max_loops(self) -> int:
        """What is left for a kernel's main loop, after a share for its others."""
        return max(
            self.limits.loop_iterations // (1 if self.specialized else _GENERIC_LOOPS) - 1000, 1
        )

    def operand(self, i: int, node: Node | None = None, place: Placement = ANYWHERE) -> Tensor:
        """A tensor, a number or an absent operand. `place` is how to upload a constant."""
        node, metas = node or self.node, self.scheduler.metas
        operand = node.inputs[i]
        if isinstance(operand, str):
            if isinstance(metas[operand], Meta):
                return self.scheduler.value(operand, place)
            operand = metas[operand]
        assert not isinstance(operand, str)
        return Tensor.literal(operand, node.working_dtype(metas))

    def operands(self) -> list[Tensor]:
        return [self.operand(i) for i in range(len(self.node.inputs))]

    def result(self, order: Shape = ()) -> Tensor:
        """Storage for the value. `order` is the dim order to use where the user chose none."""
        return self.scheduler.allocate(self.name, order, self.time)

    def scratch(
        self, label: str, sizes: Shape, dtype: str, place: Placement = ANY_BUFFER, order: Shape = ()
    ) -> Tensor:
        return self.scheduler.transient(
            (self.site, label, dtype, len(sizes)), Meta(sizes, dtype), place, order, self.time
        )[0]

    def choose(self, label: str, options: Sequence[T], best: Callable[[], T]) -> T:
        """One of several ways that are all right: the best at the bound, or the one under test."""
        if self._variant is None:
            return self.keep(label, best)
        self._variant, digit = divmod(self._variant, len(options))
        return options[digit]

    def keep(self, label: str, work_out: Callable[[], T]) -> T:
        """What this gave at the bound, so that other shapes need no other kernel."""
        key, known = (self.site, label, len(self.dispatches)), self.scheduler.choices
        if key not in known:
            known[key] = work_out()
        answer: T = known[key]
        return answer

    def always(self, label: str, fact: bool) -> bool:
        """Whether this has held at every shape so far. A kernel that relies on it changes once."""
        key, known = (self.site, label, len(self.dispatches)), self.scheduler.choices
        fact = known[key] = fact and known.get(key, True)
        return fact

    @contextmanager
    def again(self) -> Iterator["Step"]:
        """For one turn of a loop over like parts. All turns make the same choices and kernels."""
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

        `loops` is how many iterations one invocation may make. `failure` is what the shader means
        if it reports bad data. Dispatches that name one `site` share a kernel.
        """
        if not workgroups:
            return
        if loops > self.max_loops:
            raise LimitError(
                f"{self.node.label}: needs {loops} loop iterations in one invocation, and only "
                f"{self.max_loops} are safe on this driver"
            )
        scheduler, status = self.scheduler, None
        if failure:
            status = scheduler.slots.mapped("status", 4, Use.HOST)
            params["failure"] = scheduler.failure_number(f"{self.node.label}: {failure}")
        if scheduler.options.poison and self.nodes and shader != "conv_prepack":
            y = y._replace(padding=1)
        defines.setdefault("WORKGROUP", self.workgroup)
        accesses = {"y": y, **inputs}
        resources = tuple([x.tensor.memory for x in accesses.values()])
        scheduler.slots.keep(resources, self.time)
        site = site or (self.site, len(self.dispatches))
        self.dispatches.append(
            Dispatch(
                resources,
                shader,
                workgroups,
                accesses,
                params,
                words_of(accesses.values(), params),
                tuple(defines.items()),
                site,
                self.specialized,
                status,
            )
        )

    def each(
        self,
        shader: str,
        y: Tensor,
        inputs: Mapping[str, Tensor | Access],
        params: Mapping[str, Any] = {},
        *,
        apart: Sequence[int] = (),
        order: Shape = (),
        loops: int = 0,
        failure: str = "",
        **defines: Any,
    ) -> Tensor:
        """Run a shader built on each.glsl, through `y` in `order`, or else in its memory's order.

        Along the dims in `apart`, counted from the end, it treats each lane differently. Along the
        others, the input tensors must have the sizes of `y`.
        """
        dim = y.lane_dim
        together = dim not in apart
        accesses = {
            name: x if isinstance(x, Access) else lanes(x, dim) if together else Access(x)
            for name, x in inputs.items()
        }
        texels = space(y.sizes, order or y.dim_order, dim)
        params = {
            "space": texels,
            "lane_axis": unit(dim),
            "lane_size": y.sizes[dim] if -dim <= len(y.sizes) else 1,
            "lanes_together": together,
            **params,
        }
        workgroups = ceil_div(texels[-1], self.workgroup)
        loops *= 1 if together else 4
        self.dispatch(
            shader,
            workgroups,
            lanes(y, dim),
            accesses,
            params,
            loops=loops,
            failure=failure,
            **defines,
        )
        return y

    def map(
        self,
        shader: str,
        y: Tensor,
        inputs: Mapping[str, Tensor],
        params: Mapping[str, Any] = {},
        failure: str = "",
        **defines: Any,
    ) -> Tensor:
        """`each`, for a shader that reads its broadcast inputs only at the index that it writes."""
        if (
            not y.is_texture
            and y.is_dense
            and all(
                not x.sizes or (x.sizes == y.sizes and x.strides == y.strides and not x.is_texture)
                for x in inputs.values()
            )
        ):
            # Laid out alike, they are one long row, whatever their sizes are modulo four.
            row = (y.numel,)
            flat = {name: x.strided(row, (1 if x.sizes else 0,)) for name, x in inputs.items()}
            self.each(shader, y.strided(row, (1,)), flat, params, failure=failure, **defines)
            return y
        expanded = {name: x.expand(y.sizes) for name, x in inputs.items()}
        target = y
        order: Shape = ()
        if self.always("crosses", bool(across := _crossed_dims(y, expanded.values()))):
            # Neighbours take a patch of both dims, so that neither side uses a scrap of each line.
            dim, count = len(y.sizes) + y.lane_dim, y.sizes[y.lane_dim] // _PATCH
            target = y.split(dim, count)
            expanded = {name: x.split(dim, count) for name, x in expanded.items()}
            inner = (across[0] + (across[0] > dim), dim + 1)
            order = (*[d for d in target.dim_order if d not in inner], *inner)
        self.each(shader, target, expanded, params, order=order, failure=failure, **defines)
        return y

    def copy(self, x: Tensor, y: Tensor) -> Tensor:
        return self.map("copy", y, {"x": x})
