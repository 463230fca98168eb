"""`merge` loses no finding, and joins only the shards of one campaign."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from commands import Running, overlay, run_here

import texeltwin as tt
from texeltwin.backends.reference import ReferenceBackend, ReferenceProgram
from texeltwin.fuzz.campaign import fingerprint

CASE = Path(__file__).parents[1] / "cases/format-version-1.case"
SMALL = ["--seed=1", "--examples=6", "--sizes=small", "--ops=neg", "--shrink-seconds=0"]


class Flaky(ReferenceBackend):
    """Wrong while a file named `fault` exists."""

    support = tt.Support(["neg"], ["float32"], empty=False)

    class Program(ReferenceProgram):
        def run(self, arguments):
            return [y + 1 if os.path.exists("fault") else y for y in super().run(arguments)]

    def compile(self, graph, options):
        return self.Program(graph)


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shard(number, out, *options):
    return run_here("fuzz", *SMALL, f"--shard={number}/2", f"--out=shards/{out}", *options)


def flaky(number, out, fails, *options):
    Path("fault").touch() if fails else Path("fault").unlink(missing_ok=True)
    assert shard(number, out, "--backend=test_shards:Flaky", *options) == fails


def merged():
    status = run_here("merge", "shards", "--json=merged.json")
    return status, json.loads(Path("merged.json").read_text())


@pytest.mark.parametrize("folders", ["abc", "cba", "aaa"])
def test_retries_that_pass_lose_no_finding_and_count_no_case_twice(folders):
    flaky(2, "other", False)
    flaky(1, folders[0], True, "--json=first.json")
    for folder in folders[1:]:
        flaky(1, folder, False)
    status, result = merged()
    first = json.loads(Path("first.json").read_text())["findings"]
    assert (status, result["graphs"], result["error"]) == (1, 6, None)
    assert [(x["cause"], x["occurrences"]) for x in result["findings"]] == [
        (x["cause"], x["occurrences"]) for x in first
    ]


def test_a_finding_that_the_user_removed_is_not_carried_over():
    flaky(2, "other", False)
    flaky(1, "a", True)
    for case in Path("shards/a").glob("*.case"):
        case.unlink()
    flaky(1, "a", False)
    assert merged()[0] == 0


def test_a_finding_of_shaders_that_were_then_mended_is_not_carried_over(tmp_path):
    options = ["--examples=30", "--shard=1/1", "--shaders", overlay(tmp_path)]
    assert shard(1, "a", *options) == 1
    overlay(tmp_path, new="return -x; ")
    assert shard(1, "a", *options) == 0
    assert merged()[0] == 0


def test_a_killed_shard_keeps_its_findings_and_is_not_finished(tmp_path):
    running = Running(tmp_path, "--seconds=300", "--shard=1/1")
    assert any("found wrong value" in line for line in running.process.stdout)
    running.process.kill()
    running.process.communicate()
    shutil.move("findings", "shards")
    status, result = merged()
    assert (status, result["error"]) == (2, "shard 1: it did not finish")
    assert result["findings"][0]["op"] == "neg"


def test_shards_of_two_campaigns_are_refused(tmp_path, monkeypatch, capsys):
    def refusal(*options):
        assert shard(2, "b", *options) == 0
        assert run_here("merge", "shards") == 2
        return capsys.readouterr().err.rpartition("they differ in ")[2].strip()

    shaders = ["--shaders", overlay(tmp_path, new="return -x; /* One */")]
    assert shard(1, "a", *shaders) == 0
    assert refusal() == "shaders"
    assert refusal(*shaders, "--validate") == "validate"
    with monkeypatch.context() as patch:
        patch.setattr(fingerprint, "_sources", lambda: [("judge.py", "")])
        assert refusal(*shaders) == "the version of texeltwin"
    known = f'[[tool.texeltwin.known-failures]]\ncase = "{CASE}"\nreason = "r"\ncause = "hung"'
    Path("pyproject.toml").write_text(known)
    assert refusal(*shaders) == "known failures"
    Path("pyproject.toml").unlink()

    # The same shaders at another path, as another system would save them.
    Path("elsewhere").mkdir()
    text = Path("shaders/float_math.glsl").read_text("utf-8-sig")
    Path("elsewhere/float_math.glsl").write_text(text)
    assert shard(2, "b", "--shaders=elsewhere", "--timeout=60") == 0
    assert merged()[0] == 0
    overlay(tmp_path, new="return -x; /* Another */")
    assert refusal(*shaders) == "shaders"


def test_records_of_the_first_release_still_merge():
    flaky(1, "a", True)
    flaky(2, "b", False)
    for path in Path("shards").rglob("*.json"):
        record = json.loads(path.read_text())
        del record["fingerprint"], record["earlier"]
        options = record["campaign"]
        options["target"] = {
            x: options.pop(x) for x in ("backend", "device", "shaders", "validate")
        }
        options["known"] = options.pop("known_failures")
        path.write_text(json.dumps(record))
    status, result = merged()
    assert (status, result["graphs"]) == (1, 6)


def test_a_worker_with_other_code_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(fingerprint, "_sources", lambda: [("judge.py", "")])
    assert run_here("fuzz", *SMALL, "--backend=reference", "--tx=popen") == 2
    assert "differ in the version of texeltwin" in capsys.readouterr().err


class Careful(ReferenceBackend):
    def compile(self, graph, options):
        program = super().compile(graph, options)
        program.device_faults = ["its stores are wrong"]
        return program


def test_a_fault_of_the_device_is_shown_once_across_workers_and_shards(monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    note = "The device has a fault: its stores are wrong"
    for number in (1, 2):
        assert shard(number, number, f"--backend={__name__}:Careful", f"-n{number}") == 0
        assert capsys.readouterr().out.count(note) == 1
    status, result = merged()
    assert (status, result["device_faults"]) == (0, {"its stores are wrong": 6})
    assert capsys.readouterr().out.count(note) == 1
