"""The regression gate: settings, known failures, reports and the pytest plugin."""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pytest
from commands import run_here
from graphs import chain, texeltwin
from markdown_it import MarkdownIt

import texeltwin as tt
from texeltwin.backends.registry import Target
from texeltwin.formats.case import Case, dumps, load_case
from texeltwin.fuzz.child_process import ChildProcess
from texeltwin.fuzz.gate.pyproject import find_settings, replay_command
from texeltwin.fuzz.gate.replay import Gate, Grade, Outcome
from texeltwin.fuzz.settings import KnownFailure, Settings
from texeltwin.reference import Dim, Input, IntInput, Options, Placement
from texeltwin.reports.summary import Summary

ROOT = Path(__file__).parents[2]
EXAMPLES = dict(re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/ci.md").read_text(), re.DOTALL))
FAULTY = "tiny_runtime:Faulty"


def save(path, op, value):
    x = np.float32([value])
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(dumps(Case(chain({"x": x}, (op, ["x"], {})), Options(), ([x],))))
    return path


@pytest.fixture
def project(tmp_path, monkeypatch):
    """That of the manual: a runtime with one fault, which is known."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    save(tmp_path / "cases/relu-of-nan.case", "relu", np.nan)
    save(tmp_path / "cases/relu-of-one.case", "relu", 1)
    (tmp_path / "pyproject.toml").write_text(EXAMPLES["toml"])
    return tmp_path


def edit_settings(old, new):
    Path("pyproject.toml").write_text(EXAMPLES["toml"].replace(old, new), "utf-8")


def marks(path):
    """What a JUnit file says of each test."""
    tests = ElementTree.parse(path).iter("testcase")
    return {Path(x.get("name")).stem: "".join(mark.tag for mark in x) for x in tests}


def test_grades(project):
    wrong, right = project / "cases/relu-of-nan.case", project / "cases/relu-of-one.case"
    declined, damaged = save(project / "exp.case", "exp", 1), project / "pyproject.toml"
    rows = [
        (right, None, "passed"),
        (wrong, None, "failed"),
        (wrong, {}, "known"),
        (
            wrong,
            {"cause": "wrong value relu with NaN", "backend": FAULTY, "device": "TINY"},
            "known",
        ),
        (wrong, {"cause": "crashed relu"}, "failed"),
        (wrong, {"backend": "vulkan"}, "failed"),
        (wrong, {"device": "NVIDIA"}, "failed"),
        (wrong, {"case": str(right), "cause": "wrong value relu with NaN"}, "failed"),
        (right, {}, "fixed"),
        (right, {"device": "NVIDIA"}, "passed"),
        (right, {"intermittent": True}, "passed"),
        (declined, {}, "not run"),
        (declined, {"cause": "unsupported"}, "known"),
        (damaged, {}, "not run"),
    ]
    with ChildProcess(Target(FAULTY)) as worker:
        for path, entry, grade in rows:
            known = (
                () if entry is None else (KnownFailure(**{"case": path, "reason": "why"} | entry),)
            )
            outcome = Gate(worker, Settings(backend=FAULTY, known_failures=known)).replay(path)
            assert outcome.grade == grade, (path, entry)


def test_the_manuals_job_passes(project, capsys):
    commands = re.findall(r"run: texeltwin (.*)", EXAMPLES["yaml"])
    for command, known in zip(
        commands, ["relu-of-nan.case", "wrong value relu with NaN"], strict=True
    ):
        command = command.replace("$GITHUB_STEP_SUMMARY", "summary.md").replace("auto", "1")
        assert run_here(*shlex.split(command)) == 0
        summary = Path("summary.md").read_text()
        assert ": passed\n\n- On a tiny runtime\n" in summary
        assert f"{known} | Our max drops NaN |" in summary
    assert marks("reports/replay.xml") == {"relu-of-nan": "skipped", "relu-of-one": ""}
    assert marks("reports/fuzz.xml") == {"wrong value relu with NaN": "skipped", "campaign": ""}
    assert "a tiny runtime" in Path("reports/fuzz.html").read_text()
    assert "0 findings, 1 known" in capsys.readouterr().out
    assert not Path("findings").exists()


def test_a_reason_prints_in_an_ascii_locale(project):
    edit_settings("Our max", "Naïve max")
    shutil.copy(ROOT / "examples/tiny_runtime.py", project)
    done = texeltwin("replay", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, "Na\\xefve max" in done.stdout) == (0, True)


def test_a_known_failure_that_passes_fails_the_gate(project):
    assert run_here("replay", "--backend=tiny_runtime:Tiny", "--junit=r.xml", "--json=r.json") == 1
    assert marks("r.xml") == {"relu-of-nan": "failure", "relu-of-one": ""}
    assert json.loads(Path("r.json").read_text())["fixed"] == ["cases/relu-of-nan.case"]


@pytest.mark.parametrize("instead", ["", 'cause = "wrong value relu with NaN"\ndevice = "NVIDIA"'])
def test_a_campaign_is_excused_only_a_cause_that_is_known_on_its_device(project, instead):
    edit_settings('cause = "wrong value relu with NaN"', instead)
    options = ["--seed=1", "--examples=500", "--max-findings=1", "--shrink-seconds=0"]
    assert run_here("fuzz", *options, "--junit=r.xml") == 1
    assert marks("r.xml") == {"wrong value relu with NaN": "failure"}


@pytest.mark.parametrize("command", ["replay", "fuzz"])
def test_a_gate_that_could_not_run_says_so_in_its_reports(project, command):
    assert run_here(command, "--backend=metal", "--junit=r.xml", "--markdown=r.md") == 2
    assert set(marks("r.xml").values()) == {"error"}
    assert Path("r.md").read_text().startswith(f"## texeltwin {command}: failed")


def test_users_text_stays_text_in_reports(tmp_path):
    text = "<b>a</b> | *b* `c` [d](e) &amp; ]]>\x1b\udcff"
    outcomes = [Outcome(text, Grade.KNOWN, f"{text}\n# f"), Outcome(text, Grade.FAILED, "```\n<i>")]
    Summary("replay", [text], [], outcomes, 1).write(tmp_path / "r.xml", tmp_path / "r.md")
    names = [x.get("name") for x in ElementTree.parse(tmp_path / "r.xml").iter("testcase")]
    assert names == [text[:-2] + r"\x1b\udcff"] * 2
    page = MarkdownIt().enable("table").render((tmp_path / "r.md").read_text())
    assert not re.search("<(b|i|em|a|h1)[ >]", page)
    assert page.count("&lt;b&gt;a&lt;/b&gt; | *b* `c` [d](e) &amp;amp;") == 4


def test_settings_are_found_from_below_and_as_windows_saves_them(project, monkeypatch):
    text = EXAMPLES["toml"].replace("known-", "known_").replace('"cases"', '["cases"]\nseconds = 9')
    Path("pyproject.toml").write_text(text, "utf-8-sig", newline="\r\n")
    Path("cases/pyproject.toml").write_text("[tool.other]")
    monkeypatch.chdir("cases")
    settings = find_settings()
    assert settings.cases == (Path("../cases"),)
    assert settings.known_failures[0].case == "../cases/relu-of-nan.case"
    # What is typed wins, even if it is the default. A printed command must then name it too.
    assert run_here("fuzz", "--examples=3", "--backend=vulkan", "--json=r.json") == 0
    result = json.loads(Path("r.json").read_text())
    assert (result["graphs"], result["devices"] == ["a tiny runtime"]) == (3, False)
    assert replay_command(Path("a b"), Target()) == "texeltwin replay 'a b' --backend vulkan"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("backend =", "backned =", "unknown key 'backned'. Did you mean backend?"),
        ("reason =", "why =", "known failure 1: unknown key 'why'. The keys are case, reason"),
        ("reason =", "backend =", "known failure 1: it needs a reason"),
        ("Our max drops NaN", " ", "reason must be a string that is not empty"),
        ("relu-of-nan", "gone", "there is no file cases/gone.case"),
        ('"cases"', '"gone"', "cases: there is no file or folder gone"),
        ('cases = "cases"', "examples = true", "examples must be a whole number above 0"),
        ('cases = "cases"', 'seconds = "10"', "seconds must be a number above 0, not '10'"),
        ('cases = "cases"', "timeout = nan", "timeout must be a number above 0"),
        ('cases = "cases"', 'out = "pyproject.toml"', "out must be a folder"),
        ("[[tool.texeltwin.known-failures]]", "[tool.texeltwin.known-failures]", "list of tables"),
        ('"cases"', "cases", "not valid TOML in UTF-8: Invalid value (at line 3"),
    ],
)
def test_bad_settings(project, capsys, old, new, message):
    edit_settings(old, new)
    assert run_here("replay") == 2
    error = capsys.readouterr().err
    assert message in error
    assert "pyproject.toml" in error


def test_pytest_collects_cases_under_xdist(project):
    save(project / "cases/new.case", "relu", np.nan)
    save(project / "cases/fixed.case", "relu", 2)
    (project / "cases/empty.case").touch()
    with open("pyproject.toml", "a") as file:
        file.write('[[tool.texeltwin.known-failures]]\ncase = "cases/fixed.case"\nreason = "old"')
    plugins = ["--disable-plugin-autoload", "-p", "xdist.plugin", "-p", "texeltwin.fuzz.plugin"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *plugins, "-n2", "-o", f"pythonpath={ROOT}/examples"],
        env={name: x for name, x in os.environ.items() if not name.startswith("PYTEST_")},
        capture_output=True,
        text=True,
    )
    assert "3 failed, 1 passed, 1 xfailed" in done.stdout, done.stdout
    for words in (
        "cause: wrong value relu with NaN",
        "known failures: old",
        "damaged",
        "on a tiny runtime",
    ):
        assert words in done.stdout


def test_a_case_of_format_version_1_keeps_its_meaning():
    """Users have committed such files. Never write this one again: make the reader fit it."""
    path = ROOT / "tests/cases/format-version-1.case"
    assert hashlib.sha256(path.read_bytes()).hexdigest().startswith("20561edac1a15491")
    case = load_case(path)
    assert case.graph.inputs == (Input("x", "float32", (Dim(2, 6, "n", 2), 2)), IntInput("k", 1, 2))
    assert case.graph.nodes[0].inputs == ("x", -np.inf, 4)
    assert case.graph.placements["low"] == Placement("texture_3d", 1, (1, 0, 2, 2))
    assert case.options == Options(None, None, {"workgroups": 2}, {"row": 1}, ("scaled",), True)
    with tt.compile(case.graph, "reference") as model:
        totals = [model(*step)[0].tolist() if step else model.reset() for step in case.steps]
    assert totals == [[60.5, -7], [80.5, -10], None, [20.5, -3]]


def test_replay_looks_at_each_known_failure_a_fixed_number_of_times(project):
    def stats(count):
        entry = '[[tool.texeltwin.known-failures]]\ncase = "{}"\nreason = "r"\n'
        paths = [save(project / f"cases/{i}.case", "relu", np.nan) for i in range(count)]
        Path("pyproject.toml").write_text("".join(map(entry.format, paths)))
        with mock.patch.object(Path, "stat", autospec=True, side_effect=Path.stat) as stat:
            assert run_here("replay", f"--backend={FAULTY}") == 0
        return stat.call_count

    assert 10 <= stats(10) > stats(40) / 5
