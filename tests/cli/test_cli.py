"""Campaigns and replays, through the command line."""

import io
import json
import os
import shlex
import signal
from pathlib import Path

import psutil
import pytest
from commands import overlay, run_here
from graphs import texeltwin

from texeltwin.backends.registry import Target
from texeltwin.cli import ops
from texeltwin.cli.parsing import parse_ops
from texeltwin.formats.case import load_case
from texeltwin.fuzz.campaign.results import Results
from texeltwin.fuzz.campaign.xdist_controller import parse_gateways
from texeltwin.fuzz.child_process import ChildProcess
from texeltwin.fuzz.settings import Settings
from texeltwin.reference import Error
from texeltwin.reports.progress import Progress
from texeltwin.shaders import BUILT_IN

ROOT = Path(__file__).parents[2]
CASE = ROOT / "tests/cases/avg_pool2d-divided-twice.case"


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
        60,
    )
    (finding,) = result["findings"]
    assert done.returncode == 1
    assert finding["op"] in (op, "upload")
    assert finding["shader"].split()[0].endswith(".comp")
    assert finding["texel"] is not None or finding["offset"] is not None
    assert [str(path) for path in (tmp_path / "out").glob("*.case")] == [finding["case"]]
    graph = load_case(Path(finding["case"])).graph
    assert len(graph.nodes) <= 1
    assert max(size for x in graph.bounds.values() for size in x.shape) <= 5
    assert finding["replay"] in done.stdout
    assert texeltwin(*shlex.split(finding["replay"])[1:]).returncode == 1
    assert texeltwin("replay", tmp_path / "out").returncode == 0


def test_the_same_seed_gives_the_same_cases_on_any_number_of_workers(tmp_path):
    results = [
        fuzz(tmp_path, "--examples", 45, "--backend", "reference", "-n", n)[1] for n in (1, 2)
    ]
    assert results[0]["graphs"] == 45
    assert results[0] | {"seconds": 0} == results[1] | {"seconds": 0}


@pytest.mark.parametrize(("how", "kind"), [(signal.SIGSEGV, "crashed"), (signal.SIGSTOP, "hung")])
def test_a_dead_worker_is_a_finding_and_is_replaced(how, kind):
    case, before = load_case(CASE), set(psutil.Process().children())
    with ChildProcess(Target("reference"), timeout=3) as worker:
        (child,) = (x for x in set(psutil.Process().children()) - before if "-m" in x.cmdline())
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
        (["fuzz", "-n", "0"], "-n must be a count"),
        (["fuzz", "--shard", "0/2"], "with I from 1 to N"),
        (["fuzz", "--shard", "1/2"], "needs a --seed"),
        (["fuzz", "--shard", "1/9", "--seed", 1, "--examples", 8], "more shards than"),
        (["fuzz", "--tx", "gpu1"], "give ssh=HOST"),
        (["fuzz", "--out", ROOT / "README.md/cases"], "README.md is not a folder"),
        (["replay"], "name some cases"),
        (["replay", ROOT / "docs"], "no .case files"),
        (["replay", ROOT / "README.md"], "not a saved case"),
    ],
)
def test_bad_usage(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_here(*arguments) == 2
    assert message in capsys.readouterr().err


def test_gateways():
    assert parse_gateways(["2*ssh=a//device=1", " popen"]) == [*["ssh=a//device=1"] * 2, "popen"]
    with pytest.raises(Error, match="only one worker"):
        parse_gateways(["2*socket=a:1"])


@pytest.mark.parametrize(("ci", "is_live"), [("", True), ("true", False)])
def test_progress_is_live_only_on_a_terminal_outside_ci(ci, is_live, tmp_path, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setattr("sys.stdout", screen)
    monkeypatch.setattr("os.environ", {"CI": ci, "TERM": "xterm"})
    results, progress = Results(Settings(7, out=tmp_path)), Progress()
    with progress.live:
        for seconds in (1, 11, 12):
            results.receive({"device": "[a] card", "tally": {"graphs": 5}})
            results.stop(seconds)
            progress(results)
    if is_live:
        assert "\x1b[" in screen.getvalue()
        assert "15 graphs" in screen.getvalue()
    else:
        assert screen.getvalue() == "Fuzzing [a] card with seed 7\n 11.0 s  10 graphs, 0 findings\n"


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
