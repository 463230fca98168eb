"""A looser arithmetic that a backend declares, and the bounds that follow (docs/bounds.md)."""

import math
import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from texeltwin.reference.errors import Error, require
from texeltwin.reference.estimate import ROUNDING, Estimate, Rounding, finite_size
from texeltwin.reference.graph import Metas, Node
from texeltwin.reference.interpreter import estimate
from texeltwin.reference.ops import OPS

_SUMS = ("fp32", "storage", "fp16")
_FLAGS = ("tf32", "winograd")


@dataclass(frozen=True)
class Arithmetic:
    """What a backend may do beyond fp32 arithmetic within Vulkan's limits, which is the default."""

    # What sums are kept in. "storage" means fp16 for fp16 tensors, and fp32 for fp32 ones.
    sums: str = "fp32"
    # The operands of fp32 products may be cut to 10 bits of fraction.
    tf32: bool = False
    # A 3 x 3 convolution with no stride or dilation may use Winograd's method.
    winograd: bool = False
    # By op, a further error that its float results may have: as a share of each, and as an amount.
    relative: Mapping[str, float] = field(default_factory=dict)
    absolute: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require(self.sums in _SUMS, f"sums must be one of {', '.join(_SUMS)}, not {self.sums!r}")
        for op, error in (*self.relative.items(), *self.absolute.items()):
            require(op in OPS, f"unknown op {op!r} in an arithmetic. `texeltwin ops` lists them")
            is_amount = isinstance(error, numbers.Real) and 0 <= float(error) < math.inf
            require(is_amount, f"the error of {op} must be a number, 0 or more, not {error!r}")

    @classmethod
    def parse(cls, text: str) -> "Arithmetic":
        """From words such as `sums=fp16, tf32, sigmoid=1e-3, absolute:gelu=5e-4`."""
        fields: dict[str, Any] = {"relative": {}, "absolute": {}}
        for word in re.findall(r"[^\s,;]+", re.sub(r"\s*([=:])\s*", r"\1", text.lower())):
            key, _, value = word.partition("=")
            if word in _FLAGS or key == "sums":
                fields[key] = value if key == "sums" else True
                continue
            kind, _, op = key.rpartition(":")
            try:
                fields[kind or "relative"][op] = float(value)
            except (KeyError, TypeError, ValueError):
                forms = f"sums={'|'.join(_SUMS)}, tf32, winograd, OP=SHARE or absolute:OP=AMOUNT"
                raise Error(f"{word!r} is not part of an arithmetic: give {forms}") from None
        return cls(**fields)

    def __str__(self) -> str:
        """As `parse` reads it. The default is empty."""
        words = [f"sums={self.sums}"] if self.sums != "fp32" else []
        words += [flag for flag in _FLAGS if getattr(self, flag)]
        words += [f"{op}={x:g}" for op, x in self.relative.items()]
        return ",".join(words + [f"absolute:{op}={x:g}" for op, x in self.absolute.items()])

    def accumulator(self, dtype: str) -> str:
        """The dtype in which the sums of such tensors are kept."""
        is_narrow = self.sums == "fp16" or (self.sums, dtype) == ("storage", "float16")
        return "float16" if is_narrow else "float32"

    def loosens(self, op: str) -> bool:
        """Whether the op's results may be off in ways other than the rounding of their sums."""
        is_product = op in OPS and OPS[op].is_product
        return (
            op in self.relative
            or op in self.absolute
            or (is_product and (self.tf32 or self.winograd))
        )

    def estimate(self, node: Node, metas: Metas, values: Mapping[str, Estimate]) -> Estimate:
        """The node's true result, and how far a device with this arithmetic may be from it."""
        if self.sums == "fp32" and not self.loosens(node.op):
            return estimate(node, metas, values)
        dtype = node.working_dtype(metas)
        tf32 = self.tf32 and dtype == "float32"
        token = ROUNDING.set(Rounding(self.accumulator(dtype), tf32, self.winograd))
        try:
            result = estimate(node, metas, values)
        finally:
            ROUNDING.reset(token)
        if result.value.dtype.kind != "f" or not (self.relative or self.absolute):
            return result
        size = finite_size(result.value) + finite_size(result.error)
        further = self.relative.get(node.op, 0) * size + self.absolute.get(node.op, 0)
        return result._replace(error=result.error + further)
