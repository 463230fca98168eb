import subprocess
import sys

import pytest

from texeltwin.accelerated.kernels import glslang
from texeltwin.accelerated.vulkan.loader import open_loader
from texeltwin.reference.errors import DeviceError


class Libraries:
    """Stands in for the system's search, which finds only these paths."""

    def __init__(self, *paths):
        self.paths = paths

    def dlopen(self, path):
        if path not in self.paths:
            raise OSError(path)
        return path


@pytest.mark.parametrize("prefix", ["/sdk/macOS", "/opt/homebrew", "/usr/local"])
def test_the_loader_is_found_where_macos_does_not_look(monkeypatch, prefix):
    monkeypatch.setenv("VULKAN_SDK", "/sdk/macOS")
    path = f"{prefix}/lib/libvulkan.1.dylib"
    assert open_loader(Libraries(path), "darwin") == path


@pytest.mark.parametrize(("platform", "advice"), [("darwin", "brew"), ("linux", "apt-get")])
def test_the_advice_suits_the_platform(platform, advice):
    with pytest.raises(DeviceError, match=f"{advice} install"):
        open_loader(Libraries(), platform)


def test_another_compiler_in_the_same_folder_has_another_fingerprint(monkeypatch, tmp_path):
    monkeypatch.setattr(glslang, "library_folder", lambda: tmp_path)
    prints = set()
    for build in (b"13.1", b"16.6"):
        (tmp_path / "libglslang.so").write_bytes(build)
        prints.add(glslang.fingerprint.__wrapped__())
    assert len(prints) == 2


FORKS = """
import gc, os, signal, sys
import numpy as np
import texeltwin as tt
from texeltwin.reference import Graph, Input, Node

graph = Graph((Input("x", "float32", (3,)),), (Node("neg", ("x",), "y"),), ("y",))
x = np.ones(3, "float32")
model = tt.compile(graph)
model(x)
if not (child := os.fork()):
    signal.alarm(60)
    {}
    sys.exit(0)
assert os.waitpid(child, 0)[1] == 0
assert (model(x)[0] == -1).all()
"""


@pytest.mark.parametrize(
    "child",
    [
        "pass",
        "model.close()",
        "del model; gc.collect()",
        # As multiprocessing ends. Lavapipe's own exit handler would crash in this child.
        "os._exit(int(tt.compile(graph)(x)[0][0] != -1))",
    ],
)
def test_a_forked_child_ends_and_leaves_its_parent_working(child):
    subprocess.run([sys.executable, "-c", FORKS.format(child)], check=True)
