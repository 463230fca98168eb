"""Opening ExecuTorch's files: the samples, what their tags decide, and bad files."""

import random
import shutil
import struct
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from model_files import (
    CORPUS,
    DATA,
    SAMPLES,
    damaged,
    load_bytes,
    loads_or_refuses,
    program,
    sample,
)

import texeltwin as tt
from texeltwin.formats import importer
from texeltwin.formats.case import Case, dumps
from texeltwin.formats.executorch import schemas
from texeltwin.formats.executorch.blob import BlobWriter, unwrap
from texeltwin.formats.executorch.flat import Record, Schema, Table, Vector
from texeltwin.formats.executorch.segments import Segmented
from texeltwin.formats.executorch.write import to_blob, to_pte
from texeltwin.reference import Graph, Input, Node, Options, Placement, UnsupportedError

EXPORTED = DATA / "exported"
# No real export may trip the warning about shared memory.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("case", SAMPLES, ids=str)
@pytest.mark.parametrize("backend", ["reference", "vulkan"])
def test_a_sample_gives_pytorchs_answers(case, backend):
    with program(tt.load(case.path), backend) as compiled:
        case.assert_answers(compiled.run)


def observed_layouts(name, **options):
    case = sample(f"{name}.pte")
    with tt.compile(tt.load(case.path), **options) as model:
        seen = model.program.observe(case.runs()[0][0])
        return {(x.layout.storage, x.layout.packed_dim) for x in seen}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("vulkan-add", ("texture_3d", 0)),
        ("vulkan-untagged_buffer", ("buffer", 0)),
        ("vulkan-untagged_height_packed", ("texture_3d", 1)),
        ("vulkan-v05_layout_channels_packed", ("texture_3d", 2)),
    ],
)
def test_the_tags_or_else_the_compile_specs_are_what_runs(name, layout):
    assert observed_layouts(name) == {layout}


def test_the_user_overrides_the_tags():
    assert observed_layouts("vulkan-add", storage="buffer", packed_dim=1) == {("buffer", 1)}


def test_a_clone_changes_the_layout():
    graph = tt.load(CORPUS / "vulkan-conv1d/model.pte")
    clones = [node for node in graph.nodes if node.op == "clone"]
    assert clones
    assert all(graph.placements[x.output] != graph.placements[x.inputs[0]] for x in clones)


def test_state_lasts_until_reset():
    case = sample("vulkan-mutable_buffer_aliased.pte")
    with tt.compile(tt.load(case.path), "reference") as model:
        for _ in range(2):
            case.assert_answers(lambda inputs: model(*inputs))
            model.reset()


def test_an_integer_read_from_an_input_reaches_the_declared_bound():
    assert tt.load(EXPORTED / "vulkan-prefix/model.pte").output_shapes((6, 3), (1,)) == ((6, 3),)


def test_methods():
    path, x = EXPORTED / "methods.pte", np.float32([1, 2, 3])
    for method, want in (("double", 2 * x), ("negate", -x)):
        (got,) = tt.compile(tt.load(path, method=method), "reference")(x)
        np.testing.assert_array_equal(got, want)
    with pytest.raises(tt.Error, match=r"no method 'forward'.*\['double', 'negate'\]"):
        tt.load(path)


def segmented(path):
    data = memoryview(path.read_bytes())
    return Segmented(data, schemas.PROGRAM, schemas.PROGRAM_HEADER)


@pytest.mark.parametrize(
    "name",
    [
        "vulkan-v04_resnet_tiny",
        "vulkan-v05_dynamic",
        "xnnpack-add",
        "mps-v14_fp16_mlp",
    ],
)
def test_a_bare_blob(name, tmp_path):
    case = sample(f"{name}.pte")
    file = segmented(case.path)
    blob = file.segment(file.root.plans[0].delegates[0].blob.index)
    with program(load_bytes(tmp_path, blob, "blob.bin")) as compiled:
        case.assert_answers(compiled.run)


def test_a_saved_case(tmp_path):
    graph = tt.load(CORPUS / "vulkan-norms/model.pte")
    assert str(load_bytes(tmp_path, dumps(Case(graph, Options(), ())), "x.case")) == str(graph)


@pytest.mark.parametrize("name", ["vulkan-external_weights", "xnnpack-external_weights"])
def test_weights_as_executorch_0_6_lays_them_out(name, tmp_path):
    case = sample(f"{name}.pte")
    (path,) = case.path.parent.glob("*.ptd")
    named = Segmented(memoryview(path.read_bytes()), schemas.WEIGHTS, schemas.WEIGHTS_HEADER).named
    segment, tensors = b"", []
    for key, data in named.items():
        tensors.append(Record(key=key, segment=0, offset=len(segment)))
        segment += bytes(data) + bytes(-len(data) % 16)
    root = Record(alignment=16, tensors=tensors, segments=[Record(size=len(segment))], named=[])
    flat = schemas.WEIGHTS_0_6.encode(root)
    # The header goes after the identifier, which moves the root table back.
    header = struct.pack("<4sI4Q8x", b"FH01", 40, 48, len(flat), 48 + len(flat), len(segment))
    start = struct.pack("<I", struct.unpack_from("<I", flat)[0] + len(header))
    (tmp_path / "old.ptd").write_bytes(start + flat[4:8] + header + flat[8:] + segment)
    with program(tt.load(case.path, weights=tmp_path / "old.ptd")) as compiled:
        case.assert_answers(compiled.run)


@pytest.mark.parametrize("name", ["vulkan-external_weights", "xnnpack-external_weights"])
def test_weights_kept_outside(name, tmp_path):
    case = sample(f"{name}.pte")
    (weights,) = case.path.parent.glob("*.ptd")
    path = shutil.copy(case.path, tmp_path)
    with pytest.raises(tt.Error, match=r"in a \.ptd file, but there is none beside the model"):
        tt.load(path)
    with program(tt.load(path, weights=weights)) as compiled:
        case.assert_answers(compiled.run)
    (tmp_path / "a.ptd").write_bytes(weights.read_bytes()[:-8])
    with pytest.raises(tt.Error, match=r"a\.ptd: it is truncated"):
        tt.load(path)
    (tmp_path / "a.ptd").write_bytes(weights.read_bytes()[:-8] + bytes(8))
    shutil.copy(weights, tmp_path / "b.ptd")
    with pytest.raises(tt.Error, match=r"a\.ptd and .*b\.ptd differ"):
        tt.load(path)


def owner(array):
    return array if getattr(array, "base", None) is None else owner(array.base)


@pytest.mark.parametrize("name", ["vulkan-resnet_tiny.pte", "vulkan-resnet_tiny.pt2"])
def test_weights_are_not_copied_but_outlive_the_file(name, tmp_path):
    case = sample(name)
    graph = load_bytes(tmp_path, case.path.read_bytes())
    with (tmp_path / "model.pte").open("r+b") as file:
        file.write(bytes(9000))
        file.truncate()
    owners = {type(owner(x)) for x in graph.constants.values() if x.ndim == 4}
    assert owners in ({memoryview}, {bytes})
    with program(graph) as compiled:
        case.assert_answers(compiled.run)


def test_loading_needs_neither_pytorch_nor_vulkan():
    paths = [str(path) for path in (CORPUS / "xnnpack-small_cnn").glob("model.*")]
    script = (
        "import sys, texeltwin as tt; print(len([tt.load(x) for x in sys.argv[1:]]), "
        "{'torch', 'sympy', 'vulkan', 'executorch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, *paths]) == b"2 set()\n"


def test_every_unsupported_op_is_listed():
    with pytest.raises(UnsupportedError, match=r"aten::topk\.values .*\n  aten::prod\.out"):
        tt.load(EXPORTED / "unsupported.pte")
    with pytest.raises(UnsupportedError, match="control flow"):
        tt.load(EXPORTED / "cond.pte")


def chain(count):
    nodes = tuple(Node("neg", (f"x{i}",), f"x{i + 1}") for i in range(count))
    return Graph((Input("x0", "float32", (2, 3)),), nodes, (f"x{count}",))


def edited_vulkan(folder, edit, graph=None):
    root, _ = unwrap(memoryview(to_blob(graph or chain(3), "vulkan")), b"VH00", schemas.VULKAN)
    edit(root)
    del root.version, root.constants
    return load_bytes(folder, BlobWriter().wrap(b"VH00", schemas.VULKAN, **vars(root)))


def test_unsupported_calls_in_a_blob_are_listed(tmp_path):
    def rename(root):
        root.calls[0].name, root.calls[2].name = "et_vk.first", "et_vk.second"

    with pytest.raises(UnsupportedError, match=r"et_vk.first \(at vulkan\[0\].*\n  et_vk.second"):
        edited_vulkan(tmp_path, rename)


def test_shared_memory_that_is_still_in_use_gives_a_warning(tmp_path):
    def share(root):
        for value in root.values:
            if value.value.kind == "Tensor":
                value.value.memory = 0

    edited_vulkan(tmp_path, share)
    graph = replace(chain(2), outputs=("x1", "x2"))
    with pytest.warns(UserWarning, match="value 1 is read after value 2 overwrote"):
        edited_vulkan(tmp_path, share, graph)


def test_untagged_tensors_get_the_runtimes_default(tmp_path):
    graph = replace(chain(1), inputs=(Input("x0", "float32", (2, 3, 4)),))
    loaded = load_bytes(tmp_path, to_pte(graph, "vulkan"))
    assert set(loaded.placements.values()) == {Placement("texture_3d", 0)}


def test_a_blobs_own_overrides_are_ignored_as_the_runtime_ignores_them(tmp_path):
    loaded = edited_vulkan(tmp_path, lambda x: vars(x).update(storage="buffer", layout="height"))
    assert set(loaded.placements.values()) == {Placement("texture_3d", 0)}


def edited_program(folder, edit):
    root = schemas.PROGRAM.decode(memoryview(to_pte(chain(1), "vulkan")))
    edit(root.plans[0])
    return load_bytes(folder, schemas.PROGRAM.encode(root))


def setting(part, **fields):
    return lambda plan: vars(part(plan)).update(fields)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (setting(lambda p: p.delegates[0], id="CoreMLBackend"), "the delegate CoreMLBackend"),
        (setting(lambda p: p.chains[0].steps[0].value, args=[0]), "alias_buffer_mutations"),
        (setting(lambda p: p.chains[0].steps[0].value, args=[0, -1]), "value -1, but has 2"),
        (setting(lambda p: p.values[0].value, sizes=[2, 4]), r"the file declares \(2, 3\)"),
        (setting(lambda p: p.values[0].value, sizes=[2**20, 2**20]), r"2\^30 elements"),
        (setting(lambda p: p.values[0].value, sizes=[1] * 9), "rank 8"),
        (setting(lambda p: p.values[0].value, sizes=[-2, 3]), "negative size"),
        (setting(lambda p: p.values[0].value, dtype="complex64"), "tensors of complex64"),
    ],
)
def test_a_bad_program_names_its_fault(edit, message, tmp_path):
    with pytest.raises(tt.Error, match=message):
        edited_program(tmp_path, edit)


def test_the_limit_on_calls(tmp_path, monkeypatch):
    monkeypatch.setattr(importer, "MAX_CALLS", 5)
    with pytest.raises(tt.Error, match="limit of 5 calls"):
        load_bytes(tmp_path, to_pte(chain(6), "vulkan"))


def test_tables_that_share_offsets_cannot_decode_without_end():
    schema = Schema(Table(rows=Vector(Table(items=Vector(schemas.U32)))), (b"TEST",))
    rows = [Record(items=range(1000)), *[Record()] * 999]
    data = bytearray(schema.encode(Record(rows=rows)))
    start = data.index((1000).to_bytes(4, "little")) + 4
    offsets = np.frombuffer(data, "<u4", 1000, start)
    offsets[:] = offsets[0] - 4 * np.arange(1000)
    with pytest.raises(tt.Error, match="far more than its size"):
        schema.decode(memoryview(data))


@pytest.mark.parametrize(
    ("path", "message"),
    [
        (CORPUS / "none.pte", "no such file"),
        (CORPUS, "not a file"),
        (CORPUS / "index.json", "not a .pte program"),
        (CORPUS / "vulkan-add/io.npz", "not from torch.export.save"),
        (CORPUS / "xnnpack-external_weights/model.ptd", "holds only weights"),
    ],
)
def test_a_file_of_the_wrong_kind(path, message):
    with pytest.raises(tt.Error, match=f"cannot read .*{path.name}: .*{message}"):
        tt.load(path)


@pytest.mark.parametrize(
    "name", ["vulkan-conv1d.pte", "mps-v14_small_cnn.pte", "xnnpack-small_cnn.pt2"]
)
def test_a_truncated_file_never_loads(name, tmp_path):
    data = sample(name).path.read_bytes()
    for length in range(0, len(data), len(data) // 40):
        with pytest.raises(tt.Error, match=r"truncated|empty"):
            load_bytes(tmp_path, data[:length])


def test_a_damaged_file_loads_or_raises_our_error(tmp_path):
    """`benchmarks/files.py damage` tries many more, under limits on memory and time."""
    rng, outcomes = random.Random(0), set()
    for case in SAMPLES:
        data = case.path.read_bytes()
        for _ in range(8):
            (tmp_path / "model").write_bytes(damaged(data, rng))
            outcomes.add(loads_or_refuses(tmp_path / "model"))
    assert outcomes == {True, False}
