"""Cases of one node for a user's shader, and the dispatch that each stands for."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from hypothesis import reject
from hypothesis import strategies as st

from texeltwin.accelerated.user_shader.reflection import Interface
from texeltwin.accelerated.user_shader.runner import Launch, Operand, input_poison
from texeltwin.accelerated.vulkan.limits import Limits
from texeltwin.formats.case import Case
from texeltwin.fuzz.checks.shader.binding import Binding, encode
from texeltwin.fuzz.generate.data import KINDS, fill
from texeltwin.fuzz.generate.draft import Draft
from texeltwin.fuzz.generate.tiers import Tier
from texeltwin.reference.dtypes import DTYPES, Array, Scalar, Shape, narrow
from texeltwin.reference.errors import Error, require
from texeltwin.reference.graph import Graph, Node, Placement
from texeltwin.reference.inputs import Input
from texeltwin.reference.layout import Layout, ceil_div
from texeltwin.reference.op import Op
from texeltwin.reference.ops import OPS
from texeltwin.reference.protocol import Options

Function = Callable[..., Any]
# The most elements in a tensor of a small case, a large one, and one from the user's strategy.
_SMALL_NUMEL, _LARGE_NUMEL, _MAX_NUMEL = 20_000, 2**20, 2**25
_MAX_SIZE, _MAX_WORKGROUPS = 65, 65535
# The long dim of a large case: both sides of kernels' usual thresholds, and real models' widths.
_LONG = (257, 769, 1024, 1025, 2049, 4096, 4097, 8193, 11008, 16381, 32768, 32769, 65537, 151936)
# Spare texels after a tensor. Shrinking tends to the first, which must still show a stray write.
_SPARES = (1, 0, 1, 2, 5)


def _check_signature(node: Node) -> None:
    signature = inspect.signature(node.definition.shape)
    try:
        signature.bind(*node.inputs, **node.attrs)
    except TypeError as error:
        names = ", ".join(signature.parameters)
        raise Error(f"inputs and attrs do not suit {node.op}({names}): {error}") from None


@dataclass
class ShaderCases:
    """Draws a shader's cases. The fields are `check_shader`'s (docs/testing-your-shader.md)."""

    name: str
    spirv: bytes
    interface: Interface
    op: Op
    output: Binding
    operands: Sequence[Binding | Scalar | None]
    params: Function
    grid: Function | None
    shapes: Function | st.SearchStrategy[Any] | None
    ranks: Sequence[int]
    attrs: Mapping[str, Any] | Function
    data: Sequence[str] | Function
    dtype: str
    packed_dims: Sequence[int]
    axis_maps: Sequence[Shape]
    workgroups: Sequence[Shape]
    resize: bool
    zero_padding: bool
    # Why the last draw was rejected.
    rejected: str = "a strategy filtered it out"
    limits: Limits | None = None

    def __post_init__(self) -> None:
        self.inputs = [x for x in self.operands if isinstance(x, Binding)]
        given, slots = [x.name for x in (self.output, *self.inputs)], self.interface.tensors
        require(
            sorted(given) == sorted(slots),
            f"output and inputs must name each tensor of {self.name} once: {', '.join(slots)}",
        )
        require(not self.output.prepack, "the output cannot be prepacked")
        require(self.dtype in DTYPES, f"dtype must be one of {', '.join(DTYPES)}")
        require(
            callable(self.data) or set(self.data) <= set(KINDS),
            f"data must be a function, or a list of these: {', '.join(KINDS)}",
        )
        for name in ("ranks", "data", "packed_dims", "axis_maps", "workgroups"):
            require(getattr(self, name), f"{name} must not be empty")
        require(
            all(len(x) == 3 and min(x) > 0 for x in self.workgroups),
            "each of workgroups must be three sizes above 0",
        )
        for packed_dim in self.packed_dims:
            for axis_map in self.axis_maps:
                Layout((), packed_dim, axis_map=axis_map)  # Validates them.

    def _draw_shapes(self, draw: st.DrawFn, draft: Draft) -> list[Shape]:
        if self.shapes is None:
            sizes = draft.sizes(draft.pick(self.ranks), least=1)
            return [tuple(size[0] for size in sizes)] * len(self.inputs)
        if isinstance(self.shapes, st.SearchStrategy):
            shapes = draw(self.shapes)
        else:
            names = inspect.signature(self.shapes).parameters
            shapes = self.shapes(*(draft.length(_MAX_SIZE) for _ in names))
        require(
            len(shapes) == len(self.inputs) and all(isinstance(x, Sequence) for x in shapes),
            f"shapes must give a list of {len(self.inputs)} shapes, not {shapes!r}",
        )
        return list(map(tuple, shapes))

    def _draw_data(self, draft: Draft, inputs: Sequence[Input]) -> list[Array]:
        rng = np.random.default_rng(draft.integer(0, 65535))
        if not callable(self.data):
            kind = draft.pick(self.data)
            return [fill(kind, rng, x.shape, x.dtype) for x in inputs]
        arrays, shapes = self.data(rng, *(x.shape for x in inputs)), [x.shape for x in inputs]
        require(list(map(np.shape, arrays)) == shapes, f"data must give arrays of shapes {shapes}")
        return [narrow(array, x.dtype) for array, x in zip(arrays, inputs)]

    def _require_room(self, graph: Graph, most: int, is_large: bool) -> None:
        """Raise unless the case is within the device's limits, which are not the shader's fault."""
        assert self.limits
        shapes = [x.shape for x in graph.inputs if isinstance(x, Input)]
        require(max(map(math.prod, shapes), default=0) <= most, "the shapes are too large")
        layouts, attrs = self._layouts(graph), graph.nodes[0].attrs
        require(layouts[0].numel <= most, "the output is too large")
        sides = {"texture_2d": self.limits.image_2d, "texture_3d": self.limits.image_3d}
        for x, layout in zip((self.output, *self.inputs), layouts):
            storage = self.interface.tensors[x.name].storage
            if x.prepack:
                layout = x.prepacked(np.zeros(layout.sizes, bool), storage)[0]
            side = sides.get(storage, self.limits.buffer_bytes // 8)
            require(
                max(layout.extents) + max(_SPARES) <= side, "a tensor is past the device's limits"
            )
        if not is_large and max(x.numel for x in layouts) <= _SMALL_NUMEL:
            return
        require(max(x.numel for x in layouts) >= min(_LONG), "the shapes do not grow")
        grid = np.ravel(self.grid(*layouts, **attrs) if self.grid else layouts[0].extents)
        local = zip(self.interface.workgroup, zip(*self.workgroups))
        least = [fixed if key is None else min(sizes) for (fixed, key), sizes in local]
        groups = map(ceil_div, grid.tolist(), least)
        require(max(groups) <= _MAX_WORKGROUPS, "the grid is past what every device allows")

    def draw(self, draw: st.DrawFn, _ops: object, _focus: object, tier: Tier) -> Case:
        draft, is_drawn_here = Draft(draw, ()), not isinstance(self.shapes, st.SearchStrategy)
        if tier.large and is_drawn_here:
            assert self.limits
            # Some drivers end a thread's loops early, and a kernel may make several passes.
            longest = self.limits.loop_iterations // 4
            draft.lengthen(draft.pick([x for x in _LONG if x <= longest]), _LARGE_NUMEL // 8)
        shapes = self._draw_shapes(draw, draft)
        inputs = [Input(x.name, x.dtype or self.dtype, s) for x, s in zip(self.inputs, shapes)]
        given = self.attrs(*shapes) if callable(self.attrs) else self.attrs
        attrs = {k: draw(x) if isinstance(x, st.SearchStrategy) else x for k, x in given.items()}
        operands = tuple(x.name if isinstance(x, Binding) else x for x in self.operands)
        packed_dim = draft.pick(self.packed_dims)
        placements = {
            x.name: Placement(
                self.interface.tensors[x.name].storage,
                packed_dim if x.packed_dim is None else x.packed_dim,
                tuple(draft.pick(self.axis_maps)),
            )
            for x in (self.output, *self.inputs)
            if not x.prepack
        }
        custom = None if self.op.name in OPS else self.op
        node = Node(self.op.name, operands, self.output.name, attrs, custom=custom)
        _check_signature(node)
        graph = Graph(tuple(inputs), (node,), (node.output,), placements=placements)
        try:
            most = _LARGE_NUMEL if tier.large else _SMALL_NUMEL
            self._require_room(graph, most if is_drawn_here else _MAX_NUMEL, tier.large)
        except Error as error:
            self.rejected = str(error)
            reject()
        choices = {
            "workgroup": draft.integer(0, len(self.workgroups) - 1),
            "spare": draft.pick(_SPARES) if self.resize else 0,
        }
        return Case(graph, Options(variants=choices), (self._draw_data(draft, inputs),))

    def _layouts(self, graph: Graph) -> list[Layout]:
        """The output's layout, then the inputs'. That of a prepacked input only tells its sizes."""
        layouts = []
        for name in (x.name for x in (self.output, *self.inputs)):
            place = graph.placements.get(name, Placement())
            form = place.packed_dim or 0, place.storage or "buffer", place.axis_map
            layouts.append(Layout(graph.bounds[name].shape, *form))
        return layouts

    def _operand(self, binding: Binding, dtype: str, layout: Layout, array: Any) -> Operand:
        slot = self.interface.tensors[binding.name]
        if slot.dtypes is not None and dtype not in slot.dtypes:
            holds = " or ".join(slot.dtypes) or "a format that is not supported"
            raise Error(f"{binding.name} is {dtype}, but in {self.name} it holds {holds}")
        if array is None:
            return Operand(slot, dtype, layout)
        if binding.prepack:
            return Operand(slot, dtype, *binding.prepacked(array, slot.storage))
        texels = layout.pack(array.view(np.uint8) if dtype == "bool" else array)
        if not self.zero_padding:
            real = layout.pack(np.ones(layout.sizes, bool))
            texels = np.where(real, texels, input_poison(texels.dtype))
        return Operand(slot, dtype, layout, texels)

    def launch(self, case: Case) -> tuple[Launch, str]:
        """The dispatch, and its description for a reader."""
        graph, choices = case.graph, case.options.variants
        layouts, attrs = self._layouts(graph), graph.nodes[0].attrs
        arrays = [None, *(case.steps[0] or ())]
        operands = [
            self._operand(x, graph.bounds[x.name].dtype, layout, array)
            for x, layout, array in zip((self.output, *self.inputs), layouts, arrays)
        ]
        params = self.params(*layouts, **attrs)
        blocks, constants = encode(self.interface, params)
        local = []
        wanted = self.workgroups[choices["workgroup"]]
        for (declared, key), size in zip(self.interface.workgroup, wanted):
            local.append(declared if key is None else size)
            constants |= {} if key is None else {key: np.uint32(size).tobytes()}
        threads = self.grid(*layouts, **attrs) if self.grid else layouts[0].extents
        grid = np.ravel(threads)
        require(
            grid.size <= 3 and grid.dtype.kind in "iu" and grid.min() >= 0,
            f"grid must give up to three counts of threads, not {threads!r}",
        )
        groups = tuple(map(ceil_div, [*grid.tolist(), 1, 1], local))
        spare, fixed = choices["spare"], tuple(constants.items())
        text = f"{groups} workgroups of {tuple(local)}, parameters {dict(params)}"
        text += f"\neach tensor lies in a poisoned allocation {spare} larger" if spare else ""
        launch = Launch(self.name, self.spirv, operands, blocks, fixed, groups, spare, tuple(local))
        return launch, text
