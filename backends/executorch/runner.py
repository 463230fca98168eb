"""A runtime that is reached through a command with the flags of ExecuTorch's `executor_runner`.

Each run is one process, on files in a scratch folder (docs/runners.md).
"""

import hashlib
import math
import re
import shlex
import signal
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from texeltwin.backends.executorch.device import (
    DEVICE_LISTING,
    LOADER_LOG,
    smallest_program,
    vulkan_device,
)
from texeltwin.backends.executorch.program import Executable
from texeltwin.backends.shell import Job, Outcome, Shell, parse_command
from texeltwin.formats.executorch.flat import Record
from texeltwin.formats.executorch.program import dim_order, inverse
from texeltwin.reference.dtypes import Array, Shape
from texeltwin.reference.errors import (
    CrashError,
    DataError,
    DeviceError,
    DeviceLostError,
    HangError,
    LimitError,
    LinkError,
)

# Every run compiles its shaders, so it may take this many times the timeout until one has hung.
_SLOW_TIMEOUTS = 10
_BATCH_BYTES = 64 << 20
# Outcomes that were fetched ahead and never asked for are dropped, beyond this many.
_MAX_WAITING = 2000
_NUMBERS = {"Int": "<q", "Double": "<d", "Bool": "?"}
_CANNOT_START = (126, 127)


def _named(data: bytes) -> tuple[str, bytes]:
    return hashlib.blake2b(data, digest_size=12).hexdigest(), data


def _input_bytes(entry: Record, value: Any) -> bytes:
    if entry.kind != "Tensor":
        return struct.pack(_NUMBERS[entry.kind], value) if entry.kind in _NUMBERS else b""
    if value.shape != entry.sizes:
        raise LimitError(f"a runner takes an input only at its largest shape, {entry.sizes}")
    return bytes(value.transpose(dim_order(entry)).tobytes())


def _output(entry: Record, data: bytes, shape: Shape) -> Array:
    """An output of the wrong length stays flat, which the judge calls a wrong shape."""
    flat, order = (
        np.frombuffer(data, entry.dtype, len(data) // np.dtype(entry.dtype).itemsize),
        dim_order(entry),
    )
    if flat.size != math.prod(shape):
        return flat.copy()
    return flat.reshape([shape[dim] for dim in order]).transpose(inverse(order)).copy()


def _error_of(outcome: Outcome) -> Exception:
    """`executor_runner` aborts on any error, so only its log tells one from a crash."""
    status, log = outcome.status or 0, outcome.log
    lines = [x.strip() for x in log.splitlines() if x.strip() and not x.startswith("I ")]
    lines = [
        re.sub(r"^[EF] [\d:.]+ executorch:\S+\] ", "", x)
        for x in lines
        if not x.startswith("Aborted")
    ]
    said = "\n  ".join(lines[-6:])
    if status in _CANNOT_START or "CANNOT LINK EXECUTABLE" in log:
        return LinkError(f"the runner cannot start: {said}")
    if re.search(r"DEVICE_LOST|returned -4\b", log):
        return DeviceLostError(said)
    if missing := re.search(r"Backend \w+ is not registered|Missing operator.*", log):
        return LimitError(f"the runner's build cannot load it: {missing[0]}")
    if thrown := re.search(r"(?:what\(\):|uncaught exception of type \S+)\s*(.*)", log):
        return RuntimeError(thrown[1])
    if "Execution of method" in log:
        return DataError(said)  # The judge knows whether the data really were invalid.
    if "Loading of method" in log or status <= 128:
        return RuntimeError(said or f"exit status {status}")
    how = signal.strsignal(status - 128) if status - 128 in signal.valid_signals() else None
    return CrashError("\n  ".join(filter(None, [how or f"exit status {status}", said])))


class RunnerMethod:
    def __init__(self, runner: "Runner", executable: Executable, is_stateful: bool) -> None:
        self._runner, self._is_stateful = runner, is_stateful
        self._inputs, self._outputs, *_ = executable.signature
        if any(x.kind in _NUMBERS for x in self._outputs):
            raise LimitError("a runner writes no file for an output that is a plain number")
        files = {"model_path": _named(executable.data)}
        files |= {"data_path": _named(executable.weights)} if executable.weights else {}
        self._files = dict(files.values())
        flags = [f'--{flag}="$files/{name}"' for flag, (name, _) in files.items()]
        # An older runner has no such flag, and runs the first method.
        if not executable.signature.is_first_method:
            flags.append(shlex.quote(f"--method_name={executable.method}"))
        self._command = " ".join([runner.command, *flags, '--output_file="$out"'])
        # The input files of each run so far, by name.
        self._runs: list[list[tuple[str, bytes]]] = []

    def _with_inputs(self, paths: Sequence[str]) -> str:
        return f'{self._command} --inputs="{",".join(paths)}"' if paths else self._command

    def _from_the_start(self) -> str:
        """A script for all runs so far, in one process. Each waits for the last one's output."""
        paths = [f"$out.in{i}" for i in range(len(self._inputs))]
        first = f'"$out-{[x.kind for x in self._outputs].index("Tensor")}.bin"'
        wait = f'; until [ -e {first} ] || [ -e "$out-end" ]; do sleep 0.02; done; rm -f {first}; '
        copies = (
            "".join(f'cp "$files/{name}" "{x}"; ' for (name, _), x in zip(run, paths))
            for run in self._runs
        )
        run = f"{self._with_inputs(paths)} --server_mode"
        end = 'status=$?; rm -f "$out".in*; : >"$out-end"; exit $status'
        return f"{{ {wait.join(f'{x}echo' for x in copies)}; }} | {{ {run}; {end}; }}"

    def job(self, inputs: Sequence[Any]) -> Job:
        """The job for the next run."""
        own = [_named(_input_bytes(*x)) for x in zip(self._inputs, inputs)]
        is_later, self._runs = bool(self._runs), [*self._runs, own] if self._is_stateful else [own]
        script = self._with_inputs([f"$files/{name}" for name, _ in own])
        if is_later:  # Without state, running it twice shows a fault of second runs as well.
            script = self._from_the_start() if self._is_stateful else f"{script} --num_executions=2"
        return Job(script, self._files | {name: data for run in self._runs for name, data in run})

    def run(self, inputs: Sequence[Any], shapes: Callable[[], Sequence[Shape]]) -> list[Any]:
        outcome = self._runner.outcome(self.job(inputs))
        if outcome.status != 0:
            raise _error_of(outcome)
        wanted, outputs = iter(shapes()), list[Any]()
        for i, entry in enumerate(self._outputs):
            if entry.kind == "Tensor" and f"{i}.bin" not in outcome.files:
                raise RuntimeError(f"the runner wrote no file for output {i}")
            is_tensor = entry.kind == "Tensor"
            outputs.append(
                _output(entry, outcome.files[f"{i}.bin"], next(wanted)) if is_tensor else None
            )
        return outputs


class Runner:
    def __init__(self, spec: str) -> None:
        start, self.command = parse_command(spec)
        self._shell, self.name = Shell(start), "ExecuTorch through a runner"
        self.timeout, self._slow_timeouts = 30.0, _SLOW_TIMEOUTS
        # Outcomes that were fetched ahead, by the job's script, which names all of its files.
        self._waiting: dict[str, Outcome] = {}

    def load(self, executable: Executable, is_stateful: bool = False) -> RunnerMethod:
        return RunnerMethod(self, executable, is_stateful)

    def fetch(self, jobs: Sequence[Job]) -> None:
        """Run these jobs in as few round trips as memory allows, and keep their outcomes."""
        left = list({job.script: job for job in jobs if job.script not in self._waiting}.values())
        while left:
            batch, sizes = list[Job](), dict[str, int]()
            for job in left:
                if sum(sizes.values()) > _BATCH_BYTES and not job.files.keys() & sizes.keys():
                    break
                batch.append(job)
                sizes |= {name: len(data) for name, data in job.files.items()}
            limit = self.timeout * self._slow_timeouts
            for i, outcome in self._shell.run(batch, limit).items():
                if outcome.status is None:
                    self._slow_timeouts = 1  # Shrinking the case will make it hang many more times.
                    outcome = outcome._replace(log=f"no answer within {limit:g} s")
                self._waiting[batch[i].script] = outcome
            left = [job for job in left if job.script not in self._waiting]
        for script in list(self._waiting)[: -max(_MAX_WAITING, len(jobs))]:
            del self._waiting[script]

    def outcome(self, job: Job) -> Outcome:
        """Each outcome is given once, so that a failure which is said to repeat really has."""
        self.fetch([job])
        outcome = self._waiting.pop(job.script)
        if outcome.status is None:
            raise HangError(outcome.log)
        return outcome

    def describe(self, delegate: str) -> str:
        """What the delegate runs on. Raises DeviceError if the runner cannot run it at all."""
        machine = self.outcome(Job("getprop ro.product.model 2>/dev/null; uname -m")).log.split(
            "\n"
        )
        where = " ".join(filter(None, map(str.strip, machine)))
        if delegate == "portable":
            return f"the CPU of {where}"
        job = self.load(smallest_program(delegate)).job([np.ones(4, np.float32)])
        variables = "".join(f"{name}={x} " for name, x in LOADER_LOG.items())
        try:
            if (outcome := self.outcome(job._replace(script=variables + job.script))).status:
                raise _error_of(self.outcome(job))
        except (CrashError, DataError, HangError, LimitError, RuntimeError) as error:
            raise DeviceError(f"the runner cannot run even the simplest program: {error}") from None
        if delegate != "vulkan":
            return f"the CPU of {where}"
        return f"{vulkan_device(outcome.log + self.outcome(Job(DEVICE_LISTING)).log)}, {where}"

    def close(self) -> None:
        self._shell.close()
