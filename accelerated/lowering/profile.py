"""What is fastest on each kind of device. No choice here may change whether a result is right."""

from typing import NamedTuple

from texeltwin.accelerated.vulkan.device import Device
from texeltwin.reference.graph import Placement

# For each family of tiles, the nanoseconds for each term of the model in gemm/cost.py.
Weights = tuple[tuple[tuple[float, ...], ...], ...]
# From benchmarks/tile_fit.py, which minimizes both the error in log time and the time lost by
# choosing the tile that the model ranks first.
H200_WEIGHTS: Weights = (
    ((0.61, 1.4, 0.11, 0.036, 0.18, 29), (230, 0, 0, 18), (0, 0, 19, 0, 0, 0.001, 160, 2200)),
    ((0.94, 1.1, 0.82, 4.7, 0.1, 0), (38, 7.2, 0.13, 49), (33, 95, 30, 8.1, 4.5, 1000, 21, 2100)),
    ((0, 0, 0.95, 1.3, 0.14, 0), (460, 5.3, 0, 0), (0, 95, 22, 21, 14, 0, 6, 3600)),
)


class Profile(NamedTuple):
    """The defaults are for a GPU. They were measured on NVIDIA's H100 and H200 only."""

    subgroup: int
    # The cost model for a product's tiles. Without weights, it is the model of a CPU.
    tile_weights: Weights | None = H200_WEIGHTS
    # Whether products of different sizes share a kernel, which reads its sizes at run time.
    shares_product_kernels: bool = False
    # Whether several threads may share a row, and whether they keep it in registers.
    splits_rows: bool = True
    holds_rows: bool = True
    fuses_attention: bool = True
    # How many threads a depthwise convolution needs on each core, before they take several outputs.
    depthwise_threads: int = 512
    # Where to store a product's constant operand, the tensors around a convolution, and an image
    # of two or three channels, which in a buffer takes a load for each channel.
    weight_placement: Placement = Placement()
    image_placement: Placement = Placement()
    colour_placement: Placement = Placement("texture_3d", packed_dim=2)


def profile_of(device: Device) -> Profile:
    if not device.is_cpu:
        return Profile(device.subgroup_size)
    # Older lavapipes read a texture up to twice as fast as a buffer.
    images = Placement("texture_3d" if device.is_old_lavapipe else None)
    return Profile(
        device.subgroup_size,
        tile_weights=None,
        # A CPU compiles slowly and divides quickly.
        shares_product_kernels=True,
        splits_rows=False,
        holds_rows=False,
        fuses_attention=False,
        depthwise_threads=0,
        # Its threads run one after another, so each should find its own weights side by side.
        weight_placement=Placement(packed_dim=1),
        image_placement=images,
        colour_placement=images,
    )
