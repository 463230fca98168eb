"""Runs `torch.export` on a module so that its branches on small sizes and its state both show."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from texeltwin.formats.torch.program import Converted, convert
from texeltwin.formats.torch.sizes import small_sizes_allowed
from texeltwin.formats.torch.state import Assignments, NewStateError
from texeltwin.reference.errors import Error

# A call's arguments, flattened and by name.
Call = dict[str, Any]


class Example(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Traced(Converted):
    module: torch.nn.Module
    example: Example
    # Tracing took every dynamic size to be at least this, and recorded no guard that says so.
    least_size: int
    # The paths of what `forward` assigned and the graph does not keep as state.
    assigned: Sequence[str]

    @property
    def call(self) -> Call:
        """The example, as a call of the graph."""
        return dict(zip(self.names.values(), pytree.tree_leaves(tuple(self.example))))

    def example_of(self, call: Call) -> Example:
        nesting = pytree.tree_structure(tuple(self.example))
        return Example(*pytree.tree_unflatten(call.values(), nesting))


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silence logs and warnings. When a trace fails, PyTorch logs pages besides raising."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _export(
    module: torch.nn.Module, example: Example, dynamic_shapes: Any, assignments: Assignments
) -> ExportedProgram:
    while True:
        try:
            with assignments.watched(), warnings.catch_warnings():
                # Export warns that it drops them, but here they become state or are refused.
                warnings.filterwarnings("ignore", "The tensor attribute")
                return torch.export.export(
                    module, *example, dynamic_shapes=dynamic_shapes, strict=False
                )
        except NewStateError:
            continue
        except Error:
            raise
        except Exception as error:  # Tracing runs the user's code, so it can raise anything.
            raise Error(f"torch.export failed: {error}") from error


def trace(
    module: torch.nn.Module, example: Example, dynamic_shapes: Any, renamed: Mapping[str, str] = {}
) -> Traced:
    assignments = Assignments(module)

    def finished(program: ExportedProgram, least_size: int) -> Traced:
        converted = convert(program, {**assignments.paths, **renamed})
        return Traced(
            **vars(converted),
            module=module,
            example=example,
            least_size=least_size,
            assigned=assignments.others,
        )

    if dynamic_shapes:
        # Export refuses a named Dim if it then finds a guard such as n != 1.
        with contextlib.suppress(Error):
            with small_sizes_allowed(), quietly():
                program = _export(module, example, dynamic_shapes, assignments)
            return finished(program, 1)
    return finished(_export(module, example, dynamic_shapes, assignments), 2)
