"""Checks that a tensor was stored as asked, since otherwise that layout went untested."""

from collections.abc import Mapping

from texeltwin.fuzz.verdicts.finding import Finding, FoundError, Kind
from texeltwin.reference.graph import Graph, Placement
from texeltwin.reference.layout import MAX_TEXTURE_RANK, PACKED_DIMS, Layout
from texeltwin.reference.op import Meta
from texeltwin.reference.protocol import Options

# Every Vulkan device has textures with sides this long.
_GUARANTEED = {"texture_2d": 4096, "texture_3d": 256}


def _surely_fits(meta: Meta, storage: str, place: Placement, limits: Mapping[str, int]) -> bool:
    if len(meta.shape) > MAX_TEXTURE_RANK or meta.dtype == "int64":
        return False
    side = min(_GUARANTEED[storage], limits.get(storage.replace("texture", "image"), 2**31))
    packed_dims = range(len(PACKED_DIMS)) if place.packed_dim is None else [place.packed_dim]
    every = (Layout(meta.shape, x, axis_map=place.axis_map).image_extents for x in packed_dims)
    return all(max(x) <= side and (storage == "texture_3d" or x[2] == 1) for x in every)


def _asked(name: str, graph: Graph, options: Options) -> Placement:
    place = graph.placements.get(name, Placement())
    packed_dim = place.packed_dim if options.packed_dim is None else options.packed_dim
    return Placement(options.storage or place.storage, packed_dim, place.axis_map)


def require_as_asked(name: str, layout: Layout, graph: Graph, options: Options) -> None:
    """Check a tensor's layout. One that may not fit a texture can be in another storage."""
    place, problem = _asked(name, graph, options), ""
    if place.storage not in (None, layout.storage):
        bound = graph.bounds[name]
        sizes = tuple(map(max, bound.shape, layout.sizes))
        meta = Meta(sizes, bound.dtype)
        if place.storage == "buffer" or _surely_fits(
            meta, str(place.storage), place, options.limits
        ):
            problem = f"storage is {layout.storage}, and not {place.storage}"
    elif place.storage and layout.is_texture and layout.axis_map != place.axis_map:
        problem = f"axis map is {layout.axis_map}, and not {place.axis_map}"
    if place.packed_dim not in (None, layout.packed_dim):
        problem = f"packed dim is {layout.packed_dim}, and not {place.packed_dim}"
    if problem:
        raise FoundError(Finding(Kind.PLACEMENT_IGNORED, f"its {problem} as asked", value=name))
