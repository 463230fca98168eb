"""Written programs in ExecuTorch's own runtime and parser."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from executorch import runtime
from executorch.backends.vulkan.serialization import vulkan_graph_serialize as serialize
from model_files import SAMPLES, WRITABLE, expected, load_bytes, program, written

import texeltwin as tt
from texeltwin.formats.executorch import schemas
from texeltwin.formats.executorch.blob import unwrap
from texeltwin.formats.executorch.write import to_blob, to_pte
from texeltwin.fuzz.checks.model.inputs import generated
from texeltwin.reference import UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore")


class InExecuTorch:
    def __init__(self, data):
        # The runtime reads from these two for as long as the method lives.
        self.data, strict = data, runtime.Verification.InternalConsistency
        self.program = runtime.Runtime.get().load_program(data, verification=strict)
        self.method = self.program.load_method("forward")

    def __call__(self, inputs):
        return [x.numpy() for x in self.method.execute([torch.tensor(x) for x in inputs])]


def is_finite(case):
    return all(np.isfinite(x).all() for inputs, _ in case.runs() for x in inputs)


def writable_samples(delegate):
    # What XNNPACK makes of NaN and infinity says nothing about the writer.
    for case in filter(is_finite, SAMPLES) if delegate == "xnnpack" else SAMPLES:
        try:
            to_blob(graph := tt.load(case.path), delegate)
        except UnsupportedError:
            continue
        yield pytest.param(case, graph, id=str(case))


@pytest.mark.parametrize(("case", "graph"), list(writable_samples("xnnpack")))
def test_a_sample_written_for_xnnpack_gives_pytorchs_answers(case, graph):
    case.assert_answers(InExecuTorch(to_pte(graph, "xnnpack")))


@pytest.mark.parametrize("op", WRITABLE["xnnpack"])
def test_generated_graphs_run_in_xnnpack(op):
    """On tame data, to a tolerance: this tests the writer, and not XNNPACK's accuracy."""
    rng = np.random.default_rng(0)
    for graph, runs, _ in itertools.islice(written("xnnpack", op), 10):
        tame = {k: rng.standard_normal(x.shape).astype(x.dtype) for k, x in graph.constants.items()}
        graph = replace(graph, constants=tame)
        run = InExecuTorch(to_pte(graph, "xnnpack"))
        tolerance = 2e-2 if any(x.dtype == "float16" for x in graph.bounds.values()) else 1e-4
        for arguments, _ in runs:
            arguments = generated(graph, tuple(x.shape for x in arguments))
            for got, want in zip(run(arguments), expected(graph, arguments), strict=True):
                assert got.shape == want.value.shape
                close = np.isclose(got, want.value, tolerance, tolerance) | want.accepts(got)
                assert close[np.isfinite(want.value)].all(), str(graph)


@pytest.mark.parametrize(("case", "graph"), list(writable_samples("vulkan")))
def test_a_vulkan_blob_passes_through_executorchs_own_schema(case, graph, tmp_path):
    """Their parser reads ours, their serializer writes it again, and that gives the answers."""
    if any(x in (-math.inf, math.inf) for n in graph.nodes if n.op != "clamp" for x in n.inputs):
        pytest.skip("their parser goes through JSON, which has no infinity")
    blob = to_blob(graph, "vulkan")
    parsed = serialize.flatbuffer_to_vk_graph(serialize.extract_vk_flatbuffer(blob))
    theirs = serialize.convert_to_flatbuffer(parsed)
    data = bytes(unwrap(memoryview(blob), schemas.VULKAN_MAGIC, schemas.VULKAN)[1])
    header = serialize.VulkanDelegateHeader(32, len(theirs), 32 + len(theirs), len(data))
    again = header.to_bytes().ljust(32, b"\0") + theirs + data
    with program(load_bytes(tmp_path, again)) as compiled:
        case.assert_answers(compiled.run)
