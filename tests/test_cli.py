"""Campaigns and replays, through the command line."""

import functools
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from graphs import texeltwin

from texeltwin.backends.registry import Target
from texeltwin.cli import ops
from texeltwin.cli.fuzz import parse_ops
from texeltwin.formats.case import load_case
from texeltwin.fuzz.worker import Worker
from texeltwin.shaders import BUILT_IN

ROOT = Path(__file__).parent.parent
CASE = ROOT / "tests/cases/avg_pool2d-divided-twice.case"


def overlay(folder, file, old, new):
    text = (BUILT_IN / file).read_text()
    assert old in text
    (folder / "shaders").mkdir(exist_ok=True)
    # As an editor on Windows would save it.
    (folder / "shaders" / file).write_text(text.replace(old, new, 1), "utf-8-sig", newline="\r\n")
    return folder / "shaders"


def fuzz(folder, *arguments):
    done = texeltwin(
        "fuzz", "--seed", 1, "--out", folder / "out", "--json", folder / "r.json", *arguments
    )
    assert done.returncode in (0, 1), done.stderr
    return done, json.loads((folder / "r.json").read_text())


@pytest.mark.parametrize(
    ("file", "old", "new", "op"),
    [
        ("conv_window.glsl", "stride - padding", "stride - padding + 1", "convolution"),
        (
            "conv_prepack.comp",
            "input_channel >= group_inputs",
            "input_channel > group_inputs",
            "prepack",
        ),
        ("indexing.glsl", "min(size - start, 4)", "min(size - start + 1, 4)", "upload"),
    ],
)
def test_an_off_by_one_is_found_shrunk_and_replayed(tmp_path, file, old, new, op):
    shaders = overlay(tmp_path, file, old, new)
    done, result = fuzz(
        tmp_path,
        "--examples",
        100,
        "--ops",
        "conv2d",
        "--shaders",
        shaders,
        "--max-findings",
        1,
        "--shrink-seconds",
        20,
    )
    (finding,) = result["findings"]
    assert done.returncode == 1
    assert finding["op"] in (op, "upload")
    assert finding["shader"].split()[0].endswith(".comp")
    assert finding["texel"] is not None or finding["offset"] is not None
    assert [str(path) for path in (tmp_path / "out").iterdir()] == [finding["case"]]
    graph = load_case(Path(finding["case"])).graph
    assert len(graph.nodes) <= 1
    assert max(size for x in graph.bounds.values() for size in x.shape) <= 5
    assert finding["replay"] in done.stdout
    assert texeltwin(*shlex.split(finding["replay"])[1:]).returncode == 1
    assert texeltwin("replay", tmp_path / "out").returncode == 0


def test_the_same_seed_gives_the_same_cases_on_any_number_of_workers(tmp_path):
    results = [
        fuzz(tmp_path, "--examples", 230, "--backend", "reference", "-n", n)[1] for n in (1, 2)
    ]
    assert results[0]["graphs"] == 230
    assert results[0] | {"seconds": 0} == results[1] | {"seconds": 0}


def test_findings_come_back_from_workers(tmp_path):
    shaders = overlay(tmp_path, "float_math.glsl", "return -x;", "return x;")
    done, result = fuzz(
        tmp_path,
        "--examples",
        120,
        "--ops",
        "neg",
        "--shaders",
        shaders,
        "-n",
        2,
        "--shrink-seconds",
        1,
    )
    (finding,) = result["findings"]
    assert (done.returncode, finding["op"], finding["nodes"]) == (1, "neg", 1)
    assert finding["occurrences"] > 10
    assert result["graphs"] == 120


def test_ctrl_c_keeps_the_findings(tmp_path):
    shaders = overlay(tmp_path, "float_math.glsl", "return -x;", "return x;")
    options = ["--seconds", "300", "--ops", "neg", "--shaders", shaders, "--json", "r.json"]
    # A test run that was started in the background would hand down an ignored SIGINT.
    restore = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    command = [sys.executable, "-m", "texeltwin", "fuzz", *options]
    process = subprocess.Popen(command, cwd=tmp_path, preexec_fn=restore)
    while process.poll() is None and not list(tmp_path.glob("findings/*.case")):
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 1
    result = json.loads((tmp_path / "r.json").read_text())
    assert result["interrupted"]
    assert load_case(tmp_path / result["findings"][0]["case"]).graph.nodes


@pytest.mark.parametrize(("how", "kind"), [(signal.SIGSEGV, "crashed"), (signal.SIGSTOP, "hung")])
def test_a_dead_worker_is_a_finding_and_is_replaced(how, kind):
    case, before = load_case(CASE), set(psutil.Process().children())
    with Worker(Target("reference"), timeout=3) as worker:
        (child,) = set(psutil.Process().children()) - before
        child.send_signal(how)
        assert worker.judge(case).finding.kind == kind
        assert worker.judge(case).finding is None


@pytest.mark.parametrize("workers", [1, 2])
def test_a_shader_that_does_not_compile_names_its_line(tmp_path, workers):
    shaders = overlay(
        tmp_path, "indexing.glsl", "int workgroup_number() {", "int workgroup_number() { oops;"
    )
    line = (BUILT_IN / "indexing.glsl").read_text().partition("int workgroup_number")[0].count(
        "\n"
    ) + 1
    done = texeltwin("fuzz", "--shaders", shaders, "-n", workers, cwd=tmp_path)
    assert done.returncode == 2
    assert f"indexing.glsl:{line}: 'oops'" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fuzz", "--ops", "convolushun"], "Did you mean convolution"),
        (["fuzz", "--seconds", "0"], "--seconds"),
        (["fuzz", "--backend", "metal"], "unknown backend"),
        (["fuzz", "--shaders", ROOT / "docs"], "no file named like a shader"),
        (["replay", ROOT / "docs"], "no .case files"),
        (["replay", ROOT / "README.md"], "not a saved case"),
    ],
)
def test_bad_usage(arguments, message):
    done = texeltwin(*arguments)
    assert done.returncode == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("arguments", [["fuzz"], ["fuzz", "-n", 2], ["replay", CASE], ["devices"]])
def test_no_driver_is_never_a_pass(arguments):
    missing = dict.fromkeys(("VK_ICD_FILENAMES", "VK_DRIVER_FILES"), "none.json")
    done = texeltwin(*arguments, env=os.environ | missing)
    assert done.returncode == 3
    assert "mesa-vulkan-drivers" in done.stderr


def test_ops_as_people_type_them():
    typed = "aten.add.Tensor, Conv2d aten::_softmax;aten.native_layer_norm.default,view_copy,"
    assert set(parse_ops(typed)) == {"add", "convolution", "softmax", "layer_norm", "reshape"}


def test_the_docs_table_is_the_registrys():
    assert ops.markdown() in (ROOT / "docs/ops.md").read_text()
    assert ops.markdown() in texeltwin("ops").stdout
