"""ExecuTorch's Python runtime, in the user's own install of it."""

import ctypes
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from texeltwin.accelerated.vulkan.instance import Instance
from texeltwin.backends.executorch.device import LOADER_LOG, smallest_program, vulkan_device
from texeltwin.backends.executorch.program import Executable
from texeltwin.reference.dtypes import Shape
from texeltwin.reference.errors import DataError, DeviceError, Error, LimitError

# How the runtime spells its code for a kernel that its build lacks.
_OPERATOR_MISSING = "error: 0x14"


class _Method:
    def __init__(self, runtime: Any, executable: Executable) -> None:
        # The runtime reads from these for as long as the method lives.
        self._data, self._weights = executable.data, None
        if executable.weights:
            self._weights = tempfile.NamedTemporaryFile(suffix=".ptd")  # noqa: SIM115
            Path(self._weights.name).write_bytes(executable.weights)
        self._program = runtime.load_program(
            self._data, data_path=self._weights and self._weights.name
        )
        try:
            self._method = self._program.load_method(executable.method)
        except RuntimeError as error:
            if _OPERATOR_MISSING in str(error):
                raise LimitError("this build lacks one of the program's kernels") from None
            raise

    def run(self, inputs: Sequence[Any], shapes: Callable[[], Sequence[Shape]]) -> list[Any]:
        tensors = [torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in inputs]
        try:
            outputs = self._method.execute(tensors)
        except RuntimeError as error:
            # It may give only an error code. The judge knows whether the data really were invalid.
            raise DataError(str(error)) from None
        return [x.numpy().copy() if isinstance(x, torch.Tensor) else x for x in outputs]


class InProcess:
    def __init__(self, libraries: Sequence[Path] = ()) -> None:
        """Each library registers its delegate or its kernels as it is loaded."""
        try:
            from executorch.runtime import Runtime
        except ImportError as error:
            raise Error(
                f"ExecuTorch cannot be imported ({error}): pip install executorch"
            ) from None
        self._runtime, self.libraries = Runtime.get(), libraries
        for path in libraries:
            try:
                ctypes.CDLL(str(Path(path).absolute()), ctypes.RTLD_GLOBAL)
            except OSError as error:
                raise Error(f"cannot load the library {path}: {error}") from None
        self.name = f"ExecuTorch {version('executorch')}"

    def has(self, delegate: str) -> bool:
        return delegate in self._runtime.backend_registry.registered_backend_names

    def load(self, executable: Executable, is_stateful: bool = False) -> _Method:
        for delegate in sorted(executable.signature.delegates):
            if not self.has(delegate):
                raise LimitError(f"this build of {self.name} has no {delegate}: see --library")
        return _Method(self._runtime, executable)

    def describe(self, delegate: str) -> str:
        """What the delegate runs on. Another process tries it, so that this one can fork."""
        if delegate != "vulkan":
            return "the CPU"
        command = [sys.executable, "-P", "-m", __name__, *map(str, self.libraries)]
        done = subprocess.run(
            command, env=os.environ | LOADER_LOG, capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            why = done.stderr.strip().rpartition("\n")[2]
            raise DeviceError(f"the Vulkan delegate cannot run even the simplest program: {why}")
        return vulkan_device(done.stderr + done.stdout)


if __name__ == "__main__":
    InProcess(list(map(Path, sys.argv[1:]))).load(smallest_program("vulkan"))
    for adapter in Instance().adapters():  # As vulkaninfo prints them.
        print(f"deviceName = {adapter.name}\ndriverInfo = {adapter.driver}", flush=True)
    os._exit(0)  # The delegate and the driver may not agree on the order of their exit handlers.
