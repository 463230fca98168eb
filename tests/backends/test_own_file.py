"""`check` on a user's own .pte, with the runtimes of ExecuTorch's wheel."""

import contextlib
import json
import struct
from unittest import mock

import numpy as np
import pytest
import torch
from commands import run_here
from importing import as_module
from model_files import SAMPLES
from torch import nn

import texeltwin as tt
from texeltwin.backends.registry import Target
from texeltwin.formats.case import dumps, load_case
from texeltwin.formats.executorch.schemas import PROGRAM
from texeltwin.fuzz.child_process import ChildProcess

pytestmark = pytest.mark.filterwarnings("ignore")
BACKEND = "executorch-xnnpack"


@pytest.fixture(scope="module")
def check():
    """`tt.check` with one child for all the tests, since each would import PyTorch."""
    with ChildProcess(Target(BACKEND), 300, threads=True) as child:

        def check(*arguments, **options):
            kept = contextlib.nullcontext(child)
            with mock.patch("texeltwin.fuzz.checks.model.check.ChildProcess", return_value=kept):
                return tt.check(*arguments, backend=BACKEND, **options)

        check.child = child
        yield check


def export(folder, model, *shapes, delegated=True):
    """Write m.pt2 and m.pte, and give the latter."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    program = torch.export.export(model.eval(), tuple(torch.randn(x) for x in shapes))
    torch.export.save(program, folder / "m.pt2")
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()] * delegated)
    (folder / "m.pte").write_bytes(edge.to_executorch().buffer)
    return folder / "m.pte"


ON_THE_CPU = [x for x in SAMPLES if str(x).startswith(("xnnpack", "portable")) and "pte" in str(x)]


@pytest.mark.parametrize("sample", ON_THE_CPU, ids=str)
def test_a_file_that_runs_right_passes(check, sample):
    inputs, outputs = sample.runs()[0]
    report = check(tt.load(sample.path), *inputs, expected=outputs)
    assert report.ok, report
    assert report.ran.startswith("Ran the file's own bytes")


def lenet():
    pooled = [nn.Conv2d(1, 6, 5), nn.Tanh(), nn.AvgPool2d(2), nn.Conv2d(6, 4, 5), nn.MaxPool2d(2)]
    return nn.Sequential(*pooled, nn.Flatten(), nn.Linear(64, 10), nn.LogSoftmax(1))


def test_a_file_with_partitions_and_cpu_kernels_passes_with_its_source(check, tmp_path):
    model = nn.Sequential(lenet(), nn.Linear(10, 8), nn.LayerNorm(8), nn.Linear(8, 3))
    graph = tt.load(export(tmp_path, model, (1, 1, 28, 28)))
    report = check(graph, expected=tt.load(tmp_path / "m.pt2"))
    assert report.ok, report
    assert all(x in report.ran for x in ("xnnpack partitions", "CPU kernel calls"))
    assert report.notes[0] == "The export is right, and the runtime is right"


@pytest.fixture(scope="module")
def overlapping(tmp_path_factory):
    """A file whose memory plan puts the results of two calls in one place."""
    model = as_module(lambda x: torch.flip(torch.sin(x), [0]) * torch.cos(x))
    path = export(tmp_path_factory.mktemp("plan"), model, (1000,), delegated=False)
    data = path.read_bytes()
    # Each tensor takes 4,000 bytes, so these are offsets and nothing else.
    for offset in (8000, 12000):
        data = data.replace(struct.pack("<I", offset), struct.pack("<I", 4000))
    assert PROGRAM.decode(memoryview(data))
    path.write_bytes(data)
    return path


def test_a_fault_that_only_the_file_shows_is_a_finding_that_replays(check, overlapping):
    report = check(tt.load(overlapping))
    (finding,) = report.findings
    assert finding.kind == "wrong value"
    assert "memory" in finding.remark
    assert check.child.judge(load_case(dumps(report.case))).finding.kind == "wrong value"


@pytest.fixture(scope="module")
def drifted(tmp_path_factory):
    """A file, and a source that it differs from in its second op."""
    folder = tmp_path_factory.mktemp("drifted")
    export(folder, as_module(lambda x: torch.sigmoid(torch.exp(x) * 3).sum(0)), (4, 5))
    source = as_module(lambda x: torch.sigmoid(torch.exp(x) + 3).sum(0))
    torch.export.save(torch.export.export(source, (torch.ones(4, 5),)), folder / "m.pt2")
    return folder, source


def test_a_wrong_export_is_told_from_a_wrong_runtime(check, drifted):
    folder, _ = drifted
    report = check(tt.load(folder / "m.pte"), expected=tt.load(folder / "m.pt2"))
    (finding,) = report.findings
    assert (finding.kind, finding.op) == ("wrong export", "mul")
    assert "first part at add" in finding.remark
    assert report.notes[0] == "The export is wrong, and the runtime is right"


def test_the_command_holds_outputs_to_given_arrays(drifted, tmp_path):
    (folder, source), x = drifted, torch.randn(4, 5)
    np.save(tmp_path / "x.npy", x)
    options = ["check", folder / "m.pte", "--backend=reference", "--json", tmp_path / "r.json"]
    options += ["--inputs", tmp_path / "x.npy", "--expected", tmp_path / "y.npy"]
    for y, status in ((torch.sigmoid(torch.exp(x) * 3).sum(0), 0), (x, 2), (source(x), 1)):
        np.save(tmp_path / "y.npy", y)
        assert run_here(*options) == status
    assert json.loads((tmp_path / "r.json").read_text())["findings"][0]["kind"] == "wrong export"


def test_a_library_that_does_not_load_is_named(tmp_path):
    (tmp_path / "lib.so").write_text("not a library")
    with pytest.raises(tt.Error, match=r"cannot load the library .*lib\.so"):
        tt.check(tt.load(ON_THE_CPU[0].path), library=tmp_path / "lib.so")
