"""How each tensor of a graph is stored: as the user says, or else as its readers would like."""

from collections.abc import Iterable, Sequence

from texeltwin.accelerated.kernels.tensor import channels_last
from texeltwin.accelerated.lowering.context import ANYWHERE
from texeltwin.accelerated.vulkan.device import Device
from texeltwin.reference.dtypes import Shape
from texeltwin.reference.graph import Graph, Node, Placement
from texeltwin.reference.ops import OPS
from texeltwin.reference.protocol import Options

# These want their input's channels side by side.
_IMAGE_OPS = ("convolution", "max_pool2d", "avg_pool2d")


class Placements:
    def __init__(
        self, graph: Graph, options: Options, device: Device, chains: Iterable[Sequence[Node]]
    ) -> None:
        self._graph, self._options = graph, options
        images = {str(node.inputs[0]) for node in graph.nodes if node.op in _IMAGE_OPS}
        shapes = {name: graph.bounds[name].shape for name in images}
        # The dim order of each value that its readers have a wish for.
        self.orders: dict[str, Shape] = {x: channels_last(len(shapes[x])) for x in images}
        # Older lavapipes read a texture up to twice as fast as a buffer.
        self.quickest_to_read = Placement("texture_3d") if device.is_old_lavapipe else ANYWHERE
        convolved = {x[-1].output for x in chains if x[0].op == "convolution"}
        self._defaults = dict.fromkeys(images | convolved, self.quickest_to_read)
        # A colour image in a buffer would take a load for each channel of each pixel.
        for name, shape in shapes.items():
            if len(shape) == 4 and 1 < shape[1] < 4 and not device.is_cpu:
                self._defaults[name] = Placement("texture_3d", packed_dim=2)
        casts = {str(node.inputs[0]) for node in graph.nodes if node.op == "cast"}
        others = (node for node in graph.nodes if node.op in OPS and node.op != "cast")
        only_cast = casts.difference(*(node.needs for node in others))
        # A cast is a copy already, so it can read such an input where the host left it.
        self.left_in_staging = {name for name in only_cast if self.of(name) == ANYWHERE}

    def of(self, name: str, default: Placement = ANYWHERE) -> Placement:
        options = self._options
        place = self._graph.placements.get(name, self._defaults.get(name, default))
        if options.storage is None and options.packed_dim is None:
            return place
        packed_dim = place.packed_dim if options.packed_dim is None else options.packed_dim
        return Placement(options.storage or place.storage, packed_dim, place.axis_map)
