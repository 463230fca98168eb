"""No small file may ask for a great deal of memory."""

import io
import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from model_files import load_bytes, rezipped

import texeltwin as tt
from texeltwin.formats.arrays import load_inputs
from texeltwin.formats.case import Case, dumps, load_case
from texeltwin.formats.executorch import schemas
from texeltwin.formats.executorch.blob import BlobWriter, unwrap
from texeltwin.formats.executorch.write import to_blob
from texeltwin.reference import Graph, Input, Node, Options

MEBIBYTE = np.zeros(2**18, np.float32)
X = Input("x", "float32", MEBIBYTE.shape)
SUM = Graph((X,), (Node("add", ("x", "c"), "y"),), ("y",), {"c": MEBIBYTE})


def case_with(**changes):
    def change(name, data):
        return json.dumps(json.loads(data) | changes).encode() if name == "case.json" else data

    return rezipped(dumps(Case(SUM, Options(), ([MEBIBYTE],))), change)


def npy_claiming(count):
    file = io.BytesIO()
    header = {"descr": "<f4", "fortran_order": False, "shape": (count,)}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue()


@pytest.mark.parametrize(
    "changes",
    [
        {"constants": {f"c{i or ''}": "0.npy" for i in range(300)}},
        {"states": [{"name": f"s{i}", "start": "0.npy", "next": "y"} for i in range(300)]},
        {"steps": [["1.npy"]] * 300},
    ],
)
def test_an_entry_of_a_case_counts_each_time_that_it_is_named(changes):
    assert len(load_case(case_with(steps=[["1.npy"]] * 3)).steps) == 3
    with pytest.raises(tt.Error, match="would unpack to"):
        load_case(case_with(**changes))


def test_the_tensors_that_a_case_computes_count_too():
    large = {"shape": (2**30,), "dtype": "float32"}
    nodes = tuple(Node("full", (i,), f"y{i}", large) for i in range(5))
    graph = Graph((), nodes, tuple(node.output for node in nodes))
    with pytest.raises(tt.Error, match="the limit is 8 GiB"):
        load_case(dumps(Case(graph, Options(), ([],))))


def test_an_array_must_hold_what_its_header_claims(tmp_path):
    lie = npy_claiming(2**33)
    with pytest.raises(tt.Error, match="has only"):
        load_case(rezipped(case_with(), lambda name, x: lie if name == "0.npy" else x))
    (tmp_path / "x.npy").write_bytes(lie)
    with pytest.raises(tt.Error, match="has only"):
        load_inputs([tmp_path / "x.npy"], [X])


def test_a_compression_with_no_limit_to_its_growth_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "x.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", npy_claiming(MEBIBYTE.size) + MEBIBYTE.tobytes())
    with pytest.raises(tt.Error, match="rare compression"):
        load_inputs([tmp_path / "x.npz"], [X])


def test_an_expanded_input_is_refused_before_it_is_copied(tmp_path):
    torch.save(torch.zeros(1).expand(2**33), tmp_path / "x.pt")
    with pytest.raises(tt.Error, match="would unpack to"):
        load_inputs([tmp_path / "x.pt"], [X])


def test_constants_of_a_blob_count_even_if_they_share_their_bytes(tmp_path):
    nodes = tuple(Node("add", (f"y{i}", f"c{i}"), f"y{i + 1}") for i in range(300))
    constants = {f"c{i}": MEBIBYTE[:1] for i in range(300)}
    graph = Graph((replace(X, name="y0"),), nodes, ("y300",), constants)
    root, _ = unwrap(memoryview(to_blob(graph, "vulkan")), schemas.VULKAN_MAGIC, schemas.VULKAN)
    for value in (x.value for x in root.values):
        if value.kind == "Tensor":
            value.sizes, value.constant = MEBIBYTE.shape, min(value.constant, 0)
    writer = BlobWriter()
    writer.add(MEBIBYTE)
    fields = {name: getattr(root, name) for name in ("calls", "values", "inputs", "outputs")}
    with pytest.raises(tt.Error, match="would unpack to"):
        load_bytes(tmp_path, writer.wrap(schemas.VULKAN_MAGIC, schemas.VULKAN, **fields))
