"""ExecuTorch's real runtimes, in this process or through a runner.

A graph that was read from a .pte runs as that file. Any other is written directly, which is fast
and tests the runtime alone, or is made by ExecuTorch's exporter, which tests its passes too.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from texeltwin.backends.executorch.bug_report import report_files
from texeltwin.backends.executorch.exporter import exported
from texeltwin.backends.executorch.in_process import InProcess
from texeltwin.backends.executorch.program import Executable, ExecuTorchProgram, method_inputs
from texeltwin.backends.executorch.runner import Runner, RunnerMethod
from texeltwin.backends.support import Support
from texeltwin.backends.torch.module import as_tensors
from texeltwin.formats.case import Case, dumps
from texeltwin.formats.executorch import write_vulkan, write_xnnpack
from texeltwin.formats.executorch.blob import is_dynamic
from texeltwin.formats.executorch.edit import with_outputs
from texeltwin.formats.executorch.write import is_delegated, to_pte
from texeltwin.reference.arithmetic import Arithmetic
from texeltwin.reference.dtypes import FLOATS
from texeltwin.reference.errors import LimitError, UnsupportedError, require
from texeltwin.reference.graph import Graph
from texeltwin.reference.ops import OPS
from texeltwin.reference.protocol import Arguments, Options

# Each delegate's name in the runtime.
_DELEGATES = {"vulkan": "VulkanBackend", "xnnpack": "XnnpackBackend"}
_OPS_AND_DTYPES = {
    "portable": (frozenset(OPS) - {"dequantize"}, Support().dtypes),
    "vulkan": (write_vulkan.OPS & OPS.keys(), (*FLOATS, "int32", "int64", "bool")),
    "xnnpack": (write_xnnpack.OPS & OPS.keys(), FLOATS),
}
_MAX_MADE = 256
# Raises LimitError for the arguments that a program was not made for.
_Guard = Callable[[Arguments], object]


def _traced_guard(module: Callable[..., object], arguments: Arguments) -> None:
    try:
        module(*as_tensors(arguments))
    except (AssertionError, IndexError, RuntimeError) as error:
        raise LimitError(f"it was not exported for these inputs: {error}") from None


class ExecuTorchBackend:
    witness = "texeltwin.backends.torch.module:EagerBackend"
    # All three add fp16 numbers in fp16.
    arithmetic = Arithmetic(sums="storage")

    def __init__(self, name: str, export: bool, runtime: InProcess | Runner) -> None:
        """`name` is vulkan, xnnpack or portable. The last is always reached by exporting."""
        self._name, self._runtime = name, runtime
        self.runs_files, self._export = not export, export or name not in _DELEGATES
        if isinstance(runtime, InProcess) and name in _DELEGATES:
            require(
                runtime.has(_DELEGATES[name]),
                f"this build of {runtime.name} has no {name} runtime. The wheel on PyPI lacks the "
                "Vulkan one: give a build of it with --library or --runner, or build ExecuTorch "
                f"from source with -DEXECUTORCH_BUILD_{name.upper()}=ON",
            )
        how = ", through its exporter" if export else ""
        self.description = f"{runtime.name} {name}{how}, on {runtime.describe(name)}"
        is_here = isinstance(runtime, InProcess)
        self.support = Support(
            *_OPS_AND_DTYPES[name],
            resize=is_here,
            state=False,
            symbols=name != "xnnpack",
            empty=False,
            max_nodes=3,
            accepts=None if self._export else functools.partial(is_delegated, name),
            forks=is_here,
        )

    def _executable(self, graph: Graph) -> tuple[Executable, _Guard | None]:
        if (file := graph.file) and self.runs_files:
            if further := graph.outputs[file.output_count :]:
                return Executable(with_outputs(file, further), file.method), None
            return Executable(file.data, file.method, file.weights), None
        if not self._export:
            return Executable(to_pte(graph, self._name, as_exporter=True)), None
        data, traced = exported(graph, self._name)
        guard = functools.partial(_traced_guard, traced.module()) if is_dynamic(graph) else None
        return Executable(data), guard

    def compile(self, graph: Graph, options: Options) -> ExecuTorchProgram:
        """A program that the partitioner accepts and the runtime then refuses is a finding."""
        executable, guard = self._executable(graph)
        graph = graph if self.runs_files else graph.with_file(None)
        return ExecuTorchProgram(self._runtime, executable, graph, guard)

    def bug_report(self, graph: Graph, runs: Sequence[Arguments], name: str) -> dict[str, bytes]:
        executable = self._executable(graph)[0]
        libraries = self._runtime.libraries if isinstance(self._runtime, InProcess) else ()
        return report_files(graph, runs, name, executable, self.arithmetic, libraries)

    def close(self) -> None:
        pass


class RunnerBackend(ExecuTorchBackend):
    """The same through a command, which may be far away."""

    def __init__(self, name: str, export: bool, spec: str) -> None:
        self._runner = Runner(spec)
        super().__init__(name, export, self._runner)
        # Exporting takes a second, so a program that was fetched ahead is not made again.
        self._made: dict[bytes, tuple[Executable, _Guard | None]] = {}

    def _executable(self, graph: Graph) -> tuple[Executable, _Guard | None]:
        if graph.file or not self._export:
            return super()._executable(graph)
        if (key := dumps(Case(graph, Options(), ()))) not in self._made:
            self._made = dict(list(self._made.items())[-_MAX_MADE:])
            self._made[key] = super()._executable(graph)
        return self._made[key]

    def set_timeout(self, seconds: float) -> None:
        self._runner.timeout = seconds

    def prefetch(self, builds: Sequence[tuple[Graph, Sequence[Arguments | None]]]) -> None:
        """Make these runs in one batch, and keep their results until `run` asks for them."""
        jobs = []
        for graph, steps in builds:
            with contextlib.suppress(UnsupportedError):
                program = self.compile(graph, Options())
                for arguments in steps:
                    if arguments is None:
                        program.reset()
                    elif isinstance(program.method, RunnerMethod):
                        jobs.append(program.method.job(method_inputs(program.inputs, arguments)))
        self._runner.fetch(jobs)

    def close(self) -> None:
        self._runner.close()


def open_executorch(
    name: str, export: bool, runner: str | None = None, library: Sequence[Path] = ()
) -> ExecuTorchBackend:
    if runner is None:
        return ExecuTorchBackend(name, export, InProcess(library))
    require(not library, "a runner has its own libraries: put LD_PRELOAD=PATH before its command")
    return RunnerBackend(name, export, runner)
