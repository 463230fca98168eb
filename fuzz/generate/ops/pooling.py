from typing import Any

from texeltwin.fuzz.generate.data import MASKED
from texeltwin.fuzz.generate.draft import VARIANT_OF, Draft, Value, generates
from texeltwin.reference.ops.convolution import span

VARIANT_OF["max_pool2d_indices"] = "max_pool2d"


def _axis(draft: Draft, least: int, dilates: bool) -> tuple[int, int, int, int]:
    kernel = draft.integer(1, min(least + 2, 5))
    padding = max(draft.integer(0, kernel // 2), -((least - kernel) // 2))
    dilations = [d for d in (1, 1, 2, 3) if span(kernel, d) <= least + 2 * padding and d <= least]
    return kernel, draft.integer(1, 3), padding, draft.pick(dilations) if dilates else 1


@generates("max_pool2d", "max_pool2d_indices", "avg_pool2d", weight=3, family="pool")
def pool(draft: Draft, op: str, dtype: str) -> Value:
    is_masked = op != "avg_pool2d" and draft.chance(25)
    x = draft.tensor(dtype, (3, 4), least=1, kind=MASKED if is_masked else None)
    kernel, stride, padding, dilation = zip(
        *(_axis(draft, n, op != "avg_pool2d") for n in x.least[-2:])
    )
    attrs: dict[str, Any] = {"dilation": dilation}
    if op == "avg_pool2d":
        attrs = {
            "count_include_pad": draft.chance(50),
            "divisor": draft.pick((None, None, None, 3)),
        }
    return draft.tuned(
        op,
        x,
        packed_dim=2,
        kernel=kernel,
        stride=stride,
        padding=padding,
        ceil_mode=draft.chance(40),
        **attrs,
    )


@generates("adaptive_avg_pool2d", weight=2)
def adaptive_avg_pool2d(draft: Draft, op: str, dtype: str) -> Value:
    x = draft.tensor(dtype, (3, 4), least=1)
    size = (
        tuple(draft.integer(1, min(2 * n[0], 7)) for n in x.dims[-2:])
        if draft.chance(80)
        else (1, 1)
    )
    return draft.tuned(op, x, packed_dim=2, size=size)
