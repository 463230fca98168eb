"""The registry of lowerings.

A lowering turns one node into dispatches at the present shapes. It runs again for each new shape,
so there is no separate resize rule that could go stale.
"""

from collections.abc import Callable
from typing import NamedTuple

from texeltwin.accelerated.kernels.tensor import Tensor


class Lowering(NamedTuple):
    # From a Context and the node's attributes to the node's result.
    lower: Callable[..., Tensor]
    # Its first operand, or its result, is an image that is best stored channels-last.
    reads_image: bool = False
    writes_image: bool = False
    # It is a copy, so it can read a graph input where the host left it.
    reads_staging: bool = False
    # The same inputs give the same bits.
    repeatable: bool = True


LOWERINGS: dict[str, Lowering] = {}


def lowers[F: Callable[..., Tensor]](*ops: str, **facts: bool) -> Callable[[F], F]:
    """Register a function as the lowering of these ops. `facts` are fields of Lowering."""

    def register(lower: F) -> F:
        LOWERINGS.update(dict.fromkeys(ops, Lowering(lower, **facts)))
        return lower

    return register
