"""Findings that a maintainer can act on: their order, their causes, and what excuses them."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from commands import run_here
from graphs import chain
from markdown_it import MarkdownIt

import texeltwin as tt
from texeltwin.backends.reference import ReferenceBackend
from texeltwin.formats.case import dumps, load_case
from texeltwin.fuzz.verdicts.ordinary import arrays_of, is_unusual

WRONG = {
    "abs": lambda x, y: np.where(x < 0, x, y),
    "neg": lambda x, y: np.where(np.isfinite(y), np.clip(y, -1e6, 1e6), y),
    "relu": lambda x, y: np.where(np.isnan(x), 0, y),
    "sigmoid": lambda x, y: y * np.float32(1.0001),
}


class Faulty(ReferenceBackend):
    """It has a fault of each rank."""

    support = tt.Support([*WRONG, "sign"], ["float32"], state=False, empty=False, max_nodes=1)
    wrong = WRONG

    def compile(self, graph, options):
        op, program = graph.tensor_nodes[-1].op, super().compile(graph, options)
        if op == "sign":
            raise RuntimeError("no shader is called sign")
        run, name = program.run, graph.tensor_nodes[-1].needs[0]

        def faulty(given):
            x = (dict(zip((x.name for x in graph.inputs), given)) | graph.constants)[name]
            return [np.array(self.wrong[op](x, y)) for y in run(given)]

        program.run = faulty
        return program


class Worse(Faulty):
    wrong = WRONG | {"sigmoid": lambda x, y: y * np.float32(0.5)}


class LessSlight(Faulty):
    wrong = WRONG | {"sigmoid": lambda x, y: y * np.float32(1.0002)}


def fuzz(folder, *options):
    files = ["--out", folder / "found", "--json", folder / "r.json"]
    run_here("fuzz", f"--backend={__name__}:Faulty", "--seed=1", "-n1", *files, *options)
    return json.loads((folder / "r.json").read_text())


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    return fuzz(tmp_path_factory.mktemp("ranks"), "--examples=150", "--sizes=small")["findings"]


def test_findings_come_gravest_first_and_once_each(findings):
    assert [(x["op"], x["rank"]) for x in findings] == [
        ("abs", "wrong on ordinary data"),
        ("sign", "fails to load or run"),
        ("neg", "wrong at extreme magnitudes"),
        ("relu", "wrong with NaN or infinity"),
        ("sigmoid", "imprecise"),
    ]


def test_a_case_is_no_more_extreme_than_its_fault_needs(findings):
    ((x,),) = load_case(Path(findings[2]["case"])).steps
    assert 1e6 < abs(x).max() <= 1e10


def test_a_bug_report_has_pytorch_that_prints_the_right_outputs(findings):
    path = Path(findings[0]["markdown"])
    (code,) = (x.content for x in MarkdownIt().parse(path.read_text()) if x.info == "python")
    assert "texeltwin" not in code
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=path.parent, text=True)
    assert float(re.findall(r"[\d.]+", printed)[0]) == pytest.approx(findings[0]["expected"], 1e-3)


def test_ordinary_data_shows_only_the_faults_that_it_can(tmp_path):
    found = fuzz(tmp_path, "--examples=100", "--sizes=small", "--data=ordinary")["findings"]
    assert [x["op"] for x in found] == ["abs", "sign", "sigmoid"]
    arrays = (x for one in found for x in arrays_of(load_case(Path(one["case"]))))
    assert not any(is_unusual(x).any() for x in arrays)


def test_a_timed_campaign_steers_away_from_what_it_has_found(tmp_path):
    result = fuzz(tmp_path, "--seconds=5", "--ops=sign", "--sizes=small")
    assert len(result["findings"]) == 1
    assert result["avoided"] > 0


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = np.float32([2, 1])
    case = tt.Case(chain({"x": x}, ("sigmoid", ["x"], {})), tt.Options(), ([x],))
    Path("cases").mkdir()
    Path("found.case").write_bytes(dumps(case))
    return Path("pyproject.toml")


@pytest.mark.parametrize(
    "text",
    [
        '# Ours.\n[tool.texeltwin]\ncases = ["cases"]  # Here.\n\n[tool.other]\na = 1\n',
        '\ufeff[tool.texeltwin]\r\ncases = ["cases"]\r\nknown_failures = []\r\n',
        '[tool]\ntexeltwin = { cases = ["cases"] }\n',
        'tool.texeltwin.cases = ["cases"]\n\n[project]\nname = "a"\n',
    ],
)
def test_accept_writes_an_entry_and_keeps_the_rest(project, text):
    project.write_bytes(text.encode())
    reason, backend = 'a "b"\n[c]', f"--backend={__name__}:Faulty"
    for _ in range(2):
        assert run_here("accept", "found.case", "--reason", reason, backend) == 0
    before, after = (tomllib.loads(x.lstrip("\ufeff")) for x in (text, project.read_text()))
    for table in (x["tool"]["texeltwin"] for x in (before, after)):
        entries = table.pop("known-failures", None) or table.pop("known_failures", None)
    assert after == before
    assert all(x in project.read_text() for x in re.findall("#.*", text))
    assert [(x["case"], x["reason"]) for x in entries] == [("cases/found.case", reason)]
    assert run_here("replay", backend) == 0


def test_a_known_failure_excuses_only_errors_of_its_size(project):
    def backend(name):
        listed = re.sub(r'backend = ".*"\n', "", project.read_text())
        return listed.replace("cases =", f'backend = "{__name__}:{name}"\ncases =')

    project.write_text('[tool.texeltwin]\ncases = ["cases"]\n')
    project.write_text(backend("Faulty"))
    assert run_here("accept", "found.case", "--reason=approximate") == 0
    campaign = ["fuzz", "--ops=sigmoid", "--data=ordinary", "--examples=10", "--seed=1", "-n1"]
    for name, status in (("LessSlight", 0), ("Worse", 1)):
        project.write_text(backend(name))
        assert (run_here("replay"), run_here(*campaign)) == (status, status)


def test_accept_lists_nothing_for_a_case_that_passes(project):
    assert run_here("accept", "found.case", "--reason=none", "--backend=reference") == 2
    assert not project.exists()
