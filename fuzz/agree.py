"""The judge as one assertion, for users' own tests (docs/testing-your-runtime.md)."""

import functools
from typing import Any

from hypothesis import currently_in_test_context, reject

from texeltwin.backends.registry import resolve
from texeltwin.formats.case import Case
from texeltwin.fuzz.findings import Tally
from texeltwin.fuzz.isolate import isolated
from texeltwin.fuzz.judge import judge
from texeltwin.fuzz.mismatch import Mismatch
from texeltwin.reference.errors import UnsupportedError, require
from texeltwin.reference.graph import Graph
from texeltwin.reference.inputs import as_arguments
from texeltwin.reference.protocol import Backend, Options
from texeltwin.reference.rewrite import in_precision


def assert_agrees(
    case: Case | Graph,
    *inputs: Any,
    backend: str | Backend = "vulkan",
    device: int | str | None = None,
) -> Tally:
    """Raise Mismatch unless the backend is within the reference's bounds, in this process.

    Give a case, or a graph and its inputs. One that the backend declines is never a pass: it raises
    UnsupportedError or, under Hypothesis, is rejected.
    """
    __tracebackhide__ = True  # For pytest.
    if isinstance(case, Graph):
        arguments = as_arguments(case.inputs, inputs)
        case.infer(arguments)  # Inputs of the wrong shape are not the backend's fault.
        case = Case(in_precision(case, None), Options(), (arguments,))
    else:
        require(isinstance(case, Case) and not inputs, "give a case, or a graph and its inputs")
    run = functools.partial(judge, backend=resolve(backend, device))
    case, verdict = isolated(case, run(case), run)
    if verdict.finding:
        raise Mismatch(verdict.finding, case=case)
    if not verdict.tally.graphs:
        if currently_in_test_context():
            reject()
        raise UnsupportedError(verdict.unsupported)
    return verdict.tally
