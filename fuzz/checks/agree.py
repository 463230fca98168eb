"""The judge as one assertion, for users' own tests (docs/testing-your-runtime.md)."""

from typing import Any

from hypothesis import currently_in_test_context, reject

from texeltwin.backends.registry import resolve
from texeltwin.formats.case import Case
from texeltwin.fuzz.checks.mismatch import Mismatch
from texeltwin.fuzz.judge import judge
from texeltwin.fuzz.reduce.causes import isolate
from texeltwin.fuzz.verdicts.tally import Tally
from texeltwin.fuzz.verdicts.verdict import Verdict
from texeltwin.reference.errors import Error, UnsupportedError, require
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

    Give a case, or a graph and its inputs. One that the backend declines, or whose results no bound
    can judge, is never a pass: it raises an Error or, under Hypothesis, is rejected.
    """
    __tracebackhide__ = True  # For pytest.
    if isinstance(case, Graph):
        arguments = as_arguments(case.inputs, inputs)
        case.infer(arguments)  # Inputs of the wrong shape are not the backend's fault.
        case = Case(in_precision(case, None), Options(), (arguments,))
    else:
        require(isinstance(case, Case) and not inputs, "give a case, or a graph and its inputs")
    opened = resolve(backend, device)

    def run(case: Case) -> Verdict:
        verdict = judge(case, opened)
        # With no `support` of its own, declining is how a backend tells a test what it lacks.
        return verdict.held_to_claim() if getattr(opened, "has_claims", True) else verdict

    verdict = run(case)
    if failure := verdict.failure(case):
        case, finding, _ = isolate(failure, run)
        raise Mismatch(finding, case=case)
    if verdict.unsupported or verdict.unjudged:
        if currently_in_test_context():
            reject()
        if verdict.unsupported:
            raise UnsupportedError(verdict.unsupported)
        raise Error(f"could not judge {', '.join(verdict.unjudged)}: {verdict.tally.summary}")
    return verdict.tally
