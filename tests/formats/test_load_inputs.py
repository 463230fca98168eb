"""Inputs, as people save them."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from test_load_pt2 import Touch

import texeltwin as tt
from texeltwin.formats.arrays import load_inputs
from texeltwin.reference import Dim, Input, IntInput

INPUTS = (Input("image", "float32", (2, Dim(1, 3))), Input("ids", "int64", (3,)))
IMAGE, IDS = np.arange(6, dtype=np.float32).reshape(2, 3) / 4, np.array([3, 1, 2])
TENSORS = {"ids": torch.tensor(IDS), "image": torch.tensor(IMAGE)}


def npz(*arrays, **named):
    return "a.npz", lambda path: np.savez(path, *arrays, **named)


def pt(held):
    return "a.pt", lambda path: torch.save(held, path)


def loaded(folder, *files, inputs=INPUTS):
    for name, save in files:
        save(folder / name)
    return load_inputs([folder / name for name, _ in files], inputs)


FORMS = {
    "named": [npz(ids=IDS, image=IMAGE, label=IDS)],
    "positional": [npz(IMAGE, IDS)],
    "numbered": [npz(input_10=IDS, input_9=IMAGE)],
    "other names, told apart by shape": [npz(tokens=IDS, pixels=IMAGE)],
    "float64 and int32": [npz(IMAGE.astype("f8"), IDS.astype("i4"))],
    "whole floats for integers": [npz(IMAGE, IDS.astype("f4"))],
    "big-endian": [npz(IMAGE.astype(">f4"), IDS.astype(">i8"))],
    "Fortran order": [npz(np.asfortranarray(IMAGE), IDS)],
    "one file each": [("a.npy", lambda p: np.save(p, IMAGE)), ("b.npy", lambda p: np.save(p, IDS))],
    "one file each, with one key": [npz(IMAGE), ("b.npz", lambda p: np.savez(p, IDS))],
    "one file each, with names": [npz(ids=IDS), ("b.npz", lambda p: np.savez(p, image=IMAGE))],
    "a tuple": [pt((TENSORS["image"].clone().requires_grad_(), TENSORS["ids"]))],
    "a dict": [pt(TENSORS)],
    "args and kwargs": [pt(((TENSORS["image"], TENSORS["ids"]), {}))],
    "bfloat16": [
        ("a.safetensors", lambda p: save_file(TENSORS | {"image": TENSORS["image"].bfloat16()}, p))
    ],
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_the_same_inputs(form, tmp_path):
    ((image, ids),) = loaded(tmp_path, *FORMS[form])
    np.testing.assert_array_equal(image, IMAGE, strict=True)
    np.testing.assert_array_equal(ids, IDS, strict=True)


def test_several_runs_in_one_file(tmp_path):
    file = npz(run1_in0=IMAGE[:, :1], run1_in1=IDS, run0_in1=IDS, run0_in0=IMAGE, run0_out0=IDS)
    assert [image.shape for image, _ in loaded(tmp_path, file)] == [(2, 3), (2, 1)]


def test_an_integer_input(tmp_path):
    assert loaded(tmp_path, npz(n=4), inputs=[IntInput("n", 0, 9)]) == [[4]]


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (
            npz(a=IMAGE, b=IMAGE),
            r"which of the keys \['a', 'b'\] are the inputs \['image', 'ids'\]",
        ),
        (pt(TENSORS["image"]), r"expected 2 inputs \(image, ids\), but got 1"),
        (npz(IMAGE.T, IDS), r"'image' has shape \(3, 2\), but dim 0 must be 2"),
        (npz(IMAGE, IDS / 2), "'ids' must be int64, which cannot hold 1.5"),
        (npz(IMAGE.astype("f8") * 4e300, IDS), "'image' must be float32, which cannot hold 1e"),
        (npz(IMAGE * 1j, IDS), "not complex64"),
        (npz(np.array([{}]), IDS), "Object arrays cannot be loaded"),
        (("a.npz", lambda path: path.write_bytes(b"PK\3\4")), "cannot read .*a.npz"),
        (("a.safetensors", lambda path: path.write_bytes(b"\xff" * 9)), "cannot read"),
        (("a.csv", lambda path: path.touch()), "must be in one of .npy"),
        (("a.npy", lambda path: None), "No such file"),
    ],
)
def test_a_bad_file_names_the_cause(file, message, tmp_path):
    with pytest.raises(tt.Error, match=message):
        loaded(tmp_path, file)


def test_a_pickle_is_not_run(tmp_path):
    with pytest.raises(tt.Error, match="could run code"):
        loaded(tmp_path, pt(Touch(tmp_path / "ran")))
    assert not (tmp_path / "ran").exists()
