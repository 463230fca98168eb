"""For `benchmarks.drivers`: builds a folder of cases under validation, and keeps their SPIR-V."""

import faulthandler
import sys
import time
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from texeltwin.accelerated.kernels import pipelines
from texeltwin.accelerated.runtime.backend import VulkanBackend
from texeltwin.formats.case import load_case
from texeltwin.reference.errors import Error, LimitError


def main(cases, scratch, validate):
    seconds, declined, failed = defaultdict(list), Counter(), 0

    make = pipelines.Pipelines._make

    def timed(self, kernel, dispatch):
        kind = "specialized" if kernel.constants else "generic"
        kind = "paged" if any(x.pages > 1 for x in kernel.ports) else kind
        start, pipeline = time.thread_time(), make(self, kernel, dispatch)
        seconds[kind].append((time.thread_time() - start, kernel.shader))
        return pipeline

    class Saved(pipelines.Pipeline):
        def __init__(self, device, name, bindings, spirv, *rest, **fields):
            (scratch / f"{name}-{hash(spirv):x}.spv").write_bytes(spirv)
            super().__init__(device, name, bindings, spirv, *rest, **fields)

    faulthandler.enable()
    pipelines.Pipeline, pipelines.Pipelines._make = Saved, timed
    paths = sorted(cases.iterdir())
    with closing(VulkanBackend(validate=validate)) as backend:
        # Nothing runs here, so the test of these stores has failed.
        backend.device.limits = replace(backend.device.limits, half_stores=1)
        for path in paths:
            case = load_case(path)
            try:
                with closing(backend.compile(case.graph, case.options)) as program:
                    for step in case.steps:
                        program.reset() if step is None else program.run(step)
            except LimitError as error:
                declined[str(error)] += 1
            except Error as error:
                failed += 1
                print(f"  {path.name}: {error}")
        counts = f"{len(paths)} cases, {failed} failed, {declined.total()} declined"
        print(f"{backend.description}: {counts}")
    for kind, times in sorted(seconds.items()):
        slowest = ", ".join(f"{name} {x:.1f} s" for x, name in sorted(times, reverse=True)[:3])
        print(
            f"  {len(times)} {kind} pipelines in {sum(x for x, _ in times):.0f} s of CPU: {slowest}"
        )
    for reason, count in declined.most_common(5):
        print(f"  {count} declined: {reason}")
    sys.exit(failed > 0 or not seconds)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3] == "True")
