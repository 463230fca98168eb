"""Campaigns over workers, hosts and shards, and what they survive."""

import contextlib
import functools
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from commands import Running, run_here

from texeltwin.accelerated.kernels import cache
from texeltwin.formats.case import load_case
from texeltwin.fuzz import campaign
from texeltwin.fuzz.campaign.results import Results
from texeltwin.fuzz.campaign.xdist_controller import batches
from texeltwin.fuzz.settings import Settings

ROOT = Path(__file__).parents[2]
CASE = ROOT / "tests/cases/format-version-1.case"


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")


def read(path):
    return json.loads(Path(path).read_text())


def counts(path):
    """All of a result that does not depend on timing."""
    result = read(path)
    seen = {x["cause"]: x["occurrences"] for x in result["findings"]}
    return result | {"seconds": 0, "findings": seen}


@pytest.mark.parametrize(("examples", "workers"), [(3, 5), (250, 2), (100_001, 3), (10**6, 64)])
def test_batches_hold_each_case_once(examples, workers):
    shards = [batches(Settings(examples=examples, shard=(i, 3)), workers) for i in (1, 2, 3)]
    assert sorted(x for shard in shards for batch in shard for x in batch) == [*range(examples)]
    assert max(map(len, shards)) <= 1000


def test_shards_add_up_to_the_whole_campaign(capsys):
    Path("pyproject.toml").write_text(
        '[tool.texeltwin]\nbackend = "tiny_runtime:Faulty"\nshrink-seconds = 0'
    )
    (example,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/ci.md").read_text(), re.DOTALL)
    *shards, merge = [shlex.split(line)[1:] for line in example.splitlines()]
    assert [run_here(*shard) for shard in shards] == [1, 1]
    shutil.copytree("shards/1", "shards/copy")
    assert run_here(*merge, "--json=merged.json") == 1
    (finding,) = read("merged.json")["findings"]
    cases = {*Path("findings").glob("*.case")}
    assert cases == {*map(Path, [finding["case"], *finding["other_cases"]])}
    assert {tuple(node.op for node in load_case(x).graph.nodes) for x in cases} == {("relu",)}
    assert run_here(*shards[0][:5], "--out=whole", "--json=whole.json") == 1
    assert counts("merged.json") == counts("whole.json")
    assert read("merged.json")["graphs"] == 400

    def refusal(*folders):
        assert run_here("merge", *folders) == 2
        return capsys.readouterr().err

    assert "shard 2/2 is missing" in refusal("shards/1", "shards/copy")
    assert "no results of" in refusal("whole")
    record = Path("shards/copy/shard-1-of-2.json")
    record.write_text(record.read_text().replace('"seed": 1', '"seed": 2'))
    assert "they differ in seed" in refusal("shards")
    record.write_text(record.read_text()[:-9])
    assert f"{record} is damaged" in refusal("shards")
    record.write_text(json.dumps(read("shards/1/shard-1-of-2.json") | {"error": "no device"}))
    assert "shard 1: no device" in refusal("shards/copy", "shards/2")


@contextlib.contextmanager
def server(folder):
    """An execnet server on a free port of the loopback, in a folder without the shaders."""
    folder.mkdir()
    command = [sys.executable, "-u", "-m", "execnet.script.socketserver", "127.0.0.1:0"]
    # As in the background, where execnet cannot interrupt a busy worker.
    deaf = functools.partial(signal.signal, signal.SIGINT, signal.SIG_IGN)
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, text=True, preexec_fn=deaf
    ) as process:
        try:
            port = re.search(r"(\d+)\)$", process.stdout.readline())[1]
            yield process, f"socket=127.0.0.1:{port}"
        finally:
            process.kill()


def test_two_hosts_return_a_planted_fault_even_if_one_is_killed(tmp_path):
    options = ["--examples=80", "--shrink-seconds=0.5"]
    with server(tmp_path / "a") as (_, one), server(tmp_path / "b") as (victim, two):
        options_there = [*options, f"--tx={one}", f"--tx={two}"]
        whole, _ = Running(tmp_path, *options_there).result()
        expected = counts("r.json")
        shutil.rmtree("findings")
        running = Running(tmp_path, *options_there)
        victim.kill()
        result, printed = running.result()
    assert (whole["graphs"], whole["lost_workers"]) == (80, [])
    assert f"lost the worker on {two}" in printed
    # No case was dropped, and none was counted twice.
    assert counts("r.json") == expected | {"lost_workers": [two]}
    (finding,) = result["findings"]
    assert [str(x) for x in Path("findings").glob("*.case")] == [finding["case"]]
    assert finding["op"] == "neg"
    assert run_here(*shlex.split(finding["replay"])[1:]) == 1
    assert not [*Path("a").iterdir(), *Path("b").iterdir()]


def test_a_host_that_does_not_answer_is_an_error():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        gateway = f"socket=127.0.0.1:{closed.getsockname()[1]}"
        command = [sys.executable, "-m", "texeltwin", "fuzz", "--tx", gateway]
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith(f"error: cannot start a worker on {gateway}: ConnectionRefused")


@pytest.mark.parametrize("workers", [1, 2])
def test_ctrl_c_keeps_the_findings(tmp_path, workers):
    running = Running(tmp_path, "--seconds=300", f"-n{workers}")
    os.killpg(running.process.pid, signal.SIGINT)
    result, _ = running.result()
    assert result["interrupted"]
    assert load_case(Path(result["findings"][0]["case"])).graph.nodes


def test_ending_a_campaign_frees_its_server(tmp_path):
    with server(tmp_path / "a") as (process, gateway):
        running = Running(tmp_path, "--seconds=300", "--shrink-seconds=0", f"--tx={gateway}")
        running.process.terminate()
        assert running.result()[0]["interrupted"]
        assert any("Entering Accept loop" in line for line in process.stdout)


def test_an_interruption_holds_even_if_its_exception_is_swallowed(tmp_path):
    results = Results(Settings(0, examples=500, backend="reference", out=tmp_path))

    def progress(_):
        if results.tally.graphs and not results.interrupted:
            with contextlib.suppress(KeyboardInterrupt):
                campaign.interrupt(results)

    campaign.run(results, progress=progress)
    assert 0 < results.tally.graphs < 500


# Past the limit on a file's size, a write stops halfway: with an error, as on a full disk, or else
# with a signal that kills.
_SAVE_TWICE = """
import resource, signal, sys
from pathlib import Path
from texeltwin.fuzz.settings import Settings
from texeltwin.fuzz.campaign.results import Results

results, data = Results(Settings()), Path(sys.argv[1]).read_bytes()
news = {"finding": {"kind": "hung", "message": ""}, "intermittent": False}
results.receive({"found": news | {"case": data, "size": [9]}})
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
results.receive({"found": news | {"case": data[:-1], "size": [1]}})
"""


@pytest.mark.parametrize(("handler", "status"), [("SIG_IGN", 1), ("SIG_DFL", -signal.SIGXFSZ)])
def test_a_write_that_stops_halfway_loses_no_earlier_finding(handler, status):
    command = [sys.executable, "-c", _SAVE_TWICE, CASE, handler]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status
    assert [x.read_bytes() for x in Path("findings").glob("*.case")] == [CASE.read_bytes()]
    if status == 1:
        assert "File too large: 'findings/hung-" in done.stderr
        assert len(list(Path("findings").iterdir())) == 1


def test_a_report_goes_through_a_link_and_into_a_pipe():
    Path("link.json").symlink_to("real.json")
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        options = ["--backend=reference", "--json=link.json", "--markdown=pipe"]
        assert run_here("replay", CASE, *options) == 0
        assert "1 passed" in pipe.read()
    assert read("real.json")["passed"] == [str(CASE)]


def test_a_damaged_cache_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.FOLDER_SETTING, str(tmp_path))
    assert run_here("replay", CASE) == 0
    entries = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    assert len(entries) >= 3
    for number, (path, data) in enumerate(entries.items()):
        path.write_bytes([b"", data[:-4], data[:-1] + bytes([data[-1] ^ 1])][number % 3])
    assert run_here("replay", CASE) == 0
    assert {path: path.read_bytes() for path in entries} == entries
