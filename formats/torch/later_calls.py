"""Refuses a module whose later calls compute something other than its traced first one."""

import contextlib
from typing import Any, Self

from texeltwin.formats.torch.state import Snapshot
from texeltwin.formats.torch.trace import Traced, quietly, trace
from texeltwin.formats.torch.trials import agree, graph_outputs, restored, run_eagerly, varied
from texeltwin.reference.errors import UnsupportedError


class _WriteOnly:
    """Takes the place of a counter or a log. Any use but adding to it raises."""

    def _grown(self, _: Any) -> Self:
        return self

    def _read(self, *_: Any) -> bool:
        raise TypeError("forward reads a value that changes on every call")

    __add__ = __radd__ = __sub__ = append = extend = _grown
    __bool__ = __eq__ = _read


def _later_calls_agree(traced: Traced) -> bool:
    module, example = traced.module, traced.example
    with restored(module) as before:
        run_eagerly(module, example)
        if not any(before.changes()):  # Only tracing assigned, as it does in an LSTM.
            return True
        with quietly():
            later = trace(module, example, None)
        # A value that changes on every call may decide a later branch, unless it is never read.
        after_one = Snapshot(module)
        run_eagerly(module, example)
        after_one.replace_changed(_WriteOnly())
        run_eagerly(module, example)
    others = varied(traced.call)
    own = graph_outputs(traced.graph, [traced.call, *others])
    return agree(own[1:], graph_outputs(later.graph, others))


def check_later_calls(traced: Traced) -> None:
    """Raise if later calls read an assignment that cannot be state. A log or a cache passes."""
    with contextlib.suppress(Exception):  # The user's code runs here, so it can be anything.
        if _later_calls_agree(traced):
            return
    raise UnsupportedError(
        f"forward keeps state in {', '.join(traced.assigned)}, so later calls would be wrong. "
        "State must be a tensor that exists before the first call, and keeps its shape and dtype"
    )
