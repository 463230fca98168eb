"""The ExecuTorch backends."""

import contextlib
import io
import random
import runpy
import sys
from functools import partial

import numpy as np
import pytest
import torch

import texeltwin as tt
from texeltwin.backends.executorch import open_executorch
from texeltwin.backends.executorch.bug_report import report_files
from texeltwin.backends.executorch.exporter import exported
from texeltwin.backends.executorch.in_process import InProcess
from texeltwin.backends.executorch.program import Executable
from texeltwin.backends.torch.module import EagerBackend, GraphModule
from texeltwin.formats.executorch import schemas
from texeltwin.formats.executorch.blob import unwrap
from texeltwin.formats.executorch.write import is_delegated, to_pte
from texeltwin.fuzz.generate.cases import draw_case
from texeltwin.fuzz.generate.seeded import CaseDrawer
from texeltwin.fuzz.reduce.edits import with_tensors
from texeltwin.reference import Graph, Input, Node
from texeltwin.reference.inputs import Dim

pytestmark = pytest.mark.filterwarnings("ignore")
X = np.array([[-1, 2, 3]], np.float32)


def one(op, *numbers):
    return Graph((Input("x", "float32", X.shape),), (Node(op, ("x", *numbers), "y"),), ("y",))


def tame(_, x):
    """These test the module, and not PyTorch's accuracy."""
    floats = np.random.default_rng(x.size).uniform(0.1, 0.9, x.shape).astype(x.dtype)
    return floats if x.dtype.kind == "f" else x


def test_the_module_that_is_exported_computes_the_graph():
    support = tt.Support(
        dtypes=["float32", "int64", "bool"], state=False, symbols=False, max_nodes=1
    )
    ops = support.usable(set(support.ops) - {"dequantize"})
    rng, checked = random.Random(0), set()
    for op in sorted(ops):
        drawer = CaseDrawer([op], partial(draw_case, support=support))
        for _, case in filter(None, (drawer.fresh(rng) for _ in range(4))):
            case = with_tensors(case, tame)
            inputs = case.steps[0]
            try:
                (want, *_) = tt.compile(case.graph, "reference")(*inputs)
                (got, *_) = GraphModule(case.graph)(*map(torch.tensor, inputs))
            except (tt.DataError, NotImplementedError):
                continue
            assert got.numpy().dtype == want.dtype
            np.testing.assert_allclose(got, want, 1e-3, 1e-3, err_msg=str(case.graph))
            checked.add(op)
    assert checked == set(ops)


def test_without_the_wheel_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "executorch.runtime", None)
    with pytest.raises(tt.Error, match="pip install executorch"):
        open_executorch("xnnpack", export=False)


def test_a_report_is_made_only_if_eager_pytorch_confirms_it(monkeypatch):
    program = Executable(to_pte(one("mul", 2.0), "xnnpack"))
    files = report_files(one("mul", 2.0), [[X]], "a", program)
    assert list(files) == ["a.pte", "a.npz", "run_finding.py"]
    assert np.load(io.BytesIO(files["a.npz"]))["run0_eager0"].tolist() == [[-2, 4, 6]]
    assert b"import texeltwin" not in files["run_finding.py"]
    monkeypatch.setattr(GraphModule, "forward", lambda self, x: (x,))
    assert not report_files(one("mul", 2.0), [[X]], "a", program)


@pytest.mark.parametrize("name", ["xnnpack", "xnnpack+export", "portable"])
def test_a_runtime_agrees_on_a_plain_graph(name):
    assert tt.assert_agrees(one("mul", 2.0), X, backend=f"executorch-{name}").elements == 3


def test_a_build_without_the_vulkan_runtime_says_so():
    from executorch.runtime import Runtime

    if Runtime.get().backend_registry.is_available("VulkanBackend"):
        pytest.skip("this build has it")
    with pytest.raises(tt.Error, match="from source with -DEXECUTORCH_BUILD_VULKAN=ON"):
        tt.compile(one("relu"), "executorch-vulkan")


@pytest.mark.parametrize(("written", "fails"), [("relu", False), ("abs", True)])
def test_the_runner_tells_a_wrong_program_from_a_right_one(tmp_path, written, fails):
    program = Executable(to_pte(one(written), "xnnpack"))
    for name, data in report_files(one("relu"), [[X]], "a", program).items():
        (tmp_path / name).write_bytes(data)
    assert runpy.run_path(tmp_path / "run_finding.py")["main"](tmp_path / "a.pte") == fails


def vulkan_calls(program):
    """Each call's name, with the shapes and tags of its tensors."""
    start = program.index(schemas.VULKAN_MAGIC) - 4
    blob, _ = unwrap(memoryview(program)[start:], schemas.VULKAN_MAGIC, schemas.VULKAN)
    values = [x.value for x in blob.values]

    def tensors(call):
        for x in (values[i] for i in call.args if values[i].kind == "Tensor"):
            yield tuple(x.sizes), x.dtype, x.constant >= 0 or (x.storage, x.layout)

    return sorted((call.name, *tensors(call)) for call in blob.calls)


@pytest.mark.parametrize("op", ["convolution", "matmul", "mean", "cast", "index_select", "pow"])
def test_a_vulkan_program_is_written_as_the_exporter_writes_it(op):
    accepts = partial(is_delegated, "vulkan")
    flags = dict.fromkeys(("resize", "state", "symbols", "empty"), False)
    support = tt.Support([op], ["float32", "int64", "bool"], max_nodes=1, accepts=accepts, **flags)
    drawer, rng = CaseDrawer([op], partial(draw_case, support=support)), random.Random(0)
    for _, case in filter(None, (drawer.fresh(rng) for _ in range(20))):
        with contextlib.suppress(tt.LimitError):  # A later partitioner takes fewer reductions.
            made = vulkan_calls(exported(case.graph, "vulkan")[0])
            assert vulkan_calls(to_pte(case.graph, "vulkan", as_exporter=True)) == made
            return
    pytest.fail("the exporter took none")


def test_an_exported_program_is_resized():
    graph = Graph((Input("x", "float32", (Dim(1, 5),)),), (Node("neg", ("x",), "y"),), ("y",))
    case = tt.Case(graph, tt.Options(), ([X[0]], [X[0, :1]]))
    assert tt.assert_agrees(case, backend="executorch-xnnpack+export").elements == 4


@pytest.mark.parametrize(
    ("part", "error"), [("operators", tt.UnsupportedError), ("delegates", RuntimeError)]
)
def test_only_a_missing_kernel_excuses_a_program_that_does_not_load(part, error):
    if part == "operators":
        data = exported(one("mul", 2.0), "portable")[0].replace(b"aten::mul", b"aten::nul")
    else:
        data = to_pte(one("relu"), "xnnpack").replace(b"XN01", b"XN99")
    with pytest.raises(error):
        InProcess().load(Executable(data))


def test_the_witness_judges_only_what_has_a_true_result():
    select = Node("index_select", ("x", "i"), "y", {"dim": 1, "wrap": True})
    graph = Graph((Input("x", "float32", X.shape), Input("i", "int64", (1,))), (select,), ("y",))
    assert tt.assert_agrees(graph, X, np.array([-3]), backend=EagerBackend()).elements == 1
    invalid = tt.Case(graph, tt.Options(), ([X, np.array([3])],))
    with pytest.raises(tt.UnsupportedError, match="out of bounds"):
        tt.assert_agrees(invalid, backend=EagerBackend())
