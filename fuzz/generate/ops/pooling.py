from typing import Any

from texeltwin.fuzz.generate.draft import Sketch, Value, grows
from texeltwin.reference.ops.convolution import span


def _axis(sketch: Sketch, least: int, dilates: bool) -> tuple[int, int, int, int]:
    kernel = sketch.integer(1, min(least + 2, 5))
    padding = max(sketch.integer(0, kernel // 2), -((least - kernel) // 2))
    dilations = [d for d in (1, 1, 2, 3) if span(kernel, d) <= least + 2 * padding and d <= least]
    return kernel, sketch.integer(1, 3), padding, sketch.pick(dilations) if dilates else 1


@grows("max_pool2d", "max_pool2d_indices", "avg_pool2d", weight=3)
def pool(sketch: Sketch, op: str, dtype: str) -> Value:
    x = sketch.tensor(dtype, (3, 4), least=1)
    kernel, stride, padding, dilation = zip(
        *(_axis(sketch, n, op != "avg_pool2d") for n in x.least[-2:])
    )
    attrs: dict[str, Any] = {"dilation": dilation}
    if op == "avg_pool2d":
        attrs = {
            "count_include_pad": sketch.chance(50),
            "divisor": sketch.pick((None, None, None, 3)),
        }
    return sketch.tuned(
        op,
        x,
        packed_dim=2,
        kernel=kernel,
        stride=stride,
        padding=padding,
        ceil_mode=sketch.chance(40),
        **attrs,
    )


@grows("adaptive_avg_pool2d", weight=2)
def adaptive_avg_pool2d(sketch: Sketch, op: str, dtype: str) -> Value:
    x = sketch.tensor(dtype, (3, 4), least=1)
    size = (
        tuple(sketch.integer(1, min(2 * n[0], 7)) for n in x.dims[-2:])
        if sketch.chance(80)
        else (1, 1)
    )
    return sketch.tuned(op, x, packed_dim=2, size=size)
