"""Each option that names what to test is honoured or refused."""

from pathlib import Path

import numpy as np
import pytest
from commands import overlay, run_here

import texeltwin as tt
from texeltwin.accelerated.kernels.overlay import shader_texts
from texeltwin.backends.reference import ReferenceBackend
from texeltwin.reference import Graph, Input, Node

CASE = Path(__file__).parents[1] / "cases/format-version-1.case"
NEG = Graph((Input("x", "float32", (2,)),), (Node("neg", ("x",), "y"),), ("y",))
X = np.array([1, -2], np.float32)
COMMANDS = [
    ["fuzz", "--examples=2", "--sizes=small"],
    ["fuzz", "--examples=2", "--sizes=small", "-n2"],
    ["replay", CASE],
    ["check", CASE],
]


class Configurable(ReferenceBackend):
    def __init__(self, device="none", validate=False):
        self.description = f"device {device}, validate {validate}"


class Careless(ReferenceBackend):
    def __init__(self, **anything):
        pass


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def add(folder, name, text="// Some GLSL."):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("matmull.comp", "matmul.comp"),
        ("matmul.glsl", "matmul.comp"),
        ("Matmul.COMP", "matmul.comp"),
        ("matmul.comp.txt", "matmul.comp"),
        ("matmul", "matmul.comp"),
        ("mtamul.cmp", "matmul.comp"),
        ("float_math (1).glsl", "float_math.glsl"),
        ("new/matmul.comp", "matmul.comp"),
        ("my_kernel.comp", None),
    ],
)
def test_a_shader_that_would_be_ignored_is_refused_by_name(tmp_path, name, hint):
    add(folder := overlay(tmp_path), name)
    with pytest.raises(tt.Error) as raised:
        tt.compile(NEG, shaders=folder)
    assert (f"{name} (did you mean {hint}?)" if hint else f"{name}. Rename") in str(raised.value)


def test_included_files_notes_and_backups_may_stay(tmp_path):
    folder = overlay(tmp_path, "math.glsl", "\n", '\n#include "mine.glsl"\n')
    add(folder, "mine.glsl", '#include "deeper.glsl"')
    for name in ("deeper.glsl", "README.md", "math.glsl~", "math.glsl.orig", ".git/old.comp"):
        add(folder, name)
    assert shader_texts(folder).keys() - shader_texts(None).keys() == {"mine.glsl", "deeper.glsl"}
    with tt.compile(NEG, shaders=folder) as model:
        assert model(X)[0].tolist() == [-1, 2]


@pytest.mark.parametrize("command", [*COMMANDS, ["profile", CASE]])
def test_every_command_refuses_a_misnamed_shader(tmp_path, capsys, command):
    add(folder := overlay(tmp_path), "pool.comp.txt")
    assert run_here(*command, "--shaders", folder) == 2
    assert "pool.comp.txt" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "backend", "option"),
    [
        *((command, "reference", "--device=0") for command in COMMANDS),
        (COMMANDS[1], "reference", "--shaders=shaders"),
        (COMMANDS[2], "torch", "--validate"),
        (COMMANDS[2], "executorch-vulkan", "--device=1"),
        (COMMANDS[2], "test_targets:Careless", "--validate"),
        (COMMANDS[3], "test_targets:Configurable", "--shaders=shaders"),
    ],
)
def test_a_backend_refuses_an_option_that_it_cannot_honour(
    tmp_path, capsys, command, backend, option
):
    overlay(tmp_path)
    assert run_here(*command, "--backend", backend, option) == 2
    assert f"{backend} cannot honour `{option[2:].split('=')[0]}`" in capsys.readouterr().err


def test_a_gateway_s_device_is_refused_too(capsys):
    assert run_here(*COMMANDS[0], "--backend=reference", "--tx=popen//device=0") == 2
    assert "cannot honour `device`" in capsys.readouterr().err


@pytest.mark.parametrize(
    "call",
    [
        lambda: tt.compile(NEG, "reference", device=0),
        lambda: tt.compile(NEG, ReferenceBackend(), shaders="."),
        lambda: tt.check(NEG, X, backend="reference", shaders="."),
        lambda: tt.assert_agrees(NEG, X, backend=Configurable(), device="0"),
    ],
)
def test_functions_refuse_them_too(call):
    with pytest.raises(tt.Error, match="cannot honour"):
        call()


def test_a_backend_with_parameters_for_them_is_given_them(capsys):
    options = ["--backend=test_targets:Configurable", "--device=Mali", "--validate"]
    assert run_here("replay", CASE, *options) == 0
    assert "Replaying on device Mali, validate True" in capsys.readouterr().out


def test_a_project_s_options_go_with_its_backend(capsys):
    Path("pyproject.toml").write_text("[tool.texeltwin]\ndevice = 0")
    assert run_here("replay", CASE, "--backend=reference") == 0
    assert "the project's `device` is for vulkan, and is not used" in capsys.readouterr().err
    Path("pyproject.toml").write_text('[tool.texeltwin]\ndevice = 0\nbackend = "reference"')
    assert run_here("replay", CASE) == 2
    assert "cannot honour `device`" in capsys.readouterr().err
