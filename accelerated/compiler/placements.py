"""Chooses how each tensor is stored: as the user says, or else as its readers would like."""

from collections.abc import Iterable, Sequence

from texeltwin.accelerated.kernels.tensor import channels_last
from texeltwin.accelerated.lowering.context import ANYWHERE
from texeltwin.accelerated.lowering.profile import Profile
from texeltwin.accelerated.lowering.registry import LOWERINGS
from texeltwin.reference.dtypes import Shape
from texeltwin.reference.graph import Graph, Node, Placement
from texeltwin.reference.protocol import Options


class Placements:
    def __init__(
        self, graph: Graph, options: Options, profile: Profile, chains: Iterable[Sequence[Node]]
    ) -> None:
        self._graph, self._options = graph, options
        nodes = [(node, LOWERINGS[node.op]) for node in graph.nodes if node.op in LOWERINGS]
        images = {str(node.inputs[0]) for node, lowering in nodes if lowering.reads_image}
        shapes = {name: graph.bounds[name].shape for name in images}
        # The dim order that each image's readers want.
        self.orders: dict[str, Shape] = {x: channels_last(len(shapes[x])) for x in images}
        images |= {x[-1].output for x in chains if LOWERINGS[x[0].op].writes_image}
        self._defaults = dict.fromkeys(images, profile.image_placement)
        for name, shape in shapes.items():
            if len(shape) == 4 and 1 < shape[1] < 4:
                self._defaults[name] = profile.colour_placement
        copied = {str(node.inputs[0]) for node, lowering in nodes if lowering.reads_staging}
        copied -= {x for node, lowering in nodes if not lowering.reads_staging for x in node.needs}
        # The inputs that need no upload, since all their readers can take them from the host.
        self.left_in_staging = {name for name in copied if self.of(name) == ANYWHERE}

    def of(self, name: str, default: Placement = ANYWHERE) -> Placement:
        options = self._options
        placement = self._graph.placements.get(name, self._defaults.get(name, default))
        if options.storage is None and options.packed_dim is None:
            return placement
        packed_dim = placement.packed_dim if options.packed_dim is None else options.packed_dim
        return Placement(options.storage or placement.storage, packed_dim, placement.axis_map)
