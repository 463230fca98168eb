"""Runtimes that are reached through a command: here, over a real sshd, or over adb."""

import contextlib
import json
import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from commands import run_here

import texeltwin as tt
from texeltwin.backends.executorch.device import vulkan_device
from texeltwin.backends.shell import Job, Shell, parse_command
from texeltwin.formats.case import dumps, load_case
from texeltwin.formats.executorch.write import to_pte
from texeltwin.reference import Graph, Input, Node
from texeltwin.reference.errors import LinkError

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
HOSTILE = "a b'\"; touch owned; $(touch owned) `touch owned` *"


@pytest.fixture(scope="module")
def ssh(tmp_path_factory):
    """The start of a command that runs on an sshd of our own, on loopback."""
    folder = tmp_path_factory.mktemp("sshd")
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-qN", "", "-t", "ed25519", "-f", folder / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # As its service would.
    options = [
        f"ListenAddress=127.0.0.1:{port}",
        f"AuthorizedKeysFile={folder}/user.pub",
        *("StrictModes=no", "PidFile=none", "PasswordAuthentication=no", "UsePAM=yes"),
    ]
    start = ["/usr/sbin/sshd", "-Def", os.devnull, "-h", folder / "host"]
    with subprocess.Popen([*start, *(f"-o{x}" for x in options)], stderr=subprocess.PIPE) as server:
        assert b"listening" in server.stderr.readline()
        known = f"UserKnownHostsFile={folder}/known"
        yield f"ssh -F none -i {folder}/user -o {known} -p {port} 127.0.0.1"
        server.terminate()


@pytest.fixture
def link(request):
    return "adb shell" if request.config.getoption("adb") else request.getfixturevalue("ssh")


@pytest.fixture(params=["here", "remote"])
def shell(request):
    link = request.getfixturevalue("link") if request.param == "remote" else ""
    with contextlib.closing(Shell(parse_command(f"{link} true")[0])) as shell:
        yield shell


def stand_in(link="", fault=None):
    words = [f"PYTHONPATH={ROOT}", sys.executable, str(ROOT / "tests/support/stand_in_runner.py")]
    return f"{link} {shlex.join(words + [f'--fault={fault}'] * bool(fault))}"


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def test_a_batch_carries_every_byte_both_ways(shell):
    data = bytes(range(256)) * 4000 + b"\r\n"
    jobs = [Job('cp "$files/a" "$out-copy"; echo said', {"a": data}), Job("(exit 3)")]
    for _ in range(2):
        copied, failed = shell.run(jobs, 60).values()
        assert (copied.status, copied.log, copied.files) == (0, "said\n", {"copy": data})
        assert failed.status == 3


def test_a_hang_is_pinned_on_its_job_and_leaves_nothing_behind(shell, tmp_path):
    record = f'echo $$ "$files" >{tmp_path}/record; exec sleep 600'
    assert {i: x.status for i, x in shell.run([Job("true"), Job(record)], 2).items()} == {1: None}
    pid, files = (tmp_path / "record").read_text().split()
    assert eventually(lambda: not is_alive(int(pid)) and not Path(files).parent.exists())
    assert shell.run([Job("true")], 60)[0].status == 0


def test_a_command_stays_text(link, shell, tmp_path):
    _, command = parse_command(f"{link} printf %s {shlex.quote(HOSTILE)}")
    assert shell.run([Job(f"cd {tmp_path}; {command}")], 60)[0].log == HOSTILE
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "start", "command"),
    [
        ("ssh -p 22 -vi key pi ~/run --x", "ssh -p 22 -vi key", '"$HOME"/run --x'),
        ("ssh pi 'A=1 run --x'", "ssh", "env A=1 run --x"),
        ("adb -s R5 shell /data/run", "adb -s R5 shell -T", "/data/run"),
    ],
)
def test_a_command_is_read_as_users_type_it(text, start, command):
    words, rest = parse_command(text)
    assert (words[: len(start.split())], rest) == (start.split(), command)


@pytest.mark.parametrize("text", ["", "ssh pi", "adb /data/run", "run 'x"])
def test_a_command_that_cannot_be_read_is_refused(text):
    with pytest.raises(tt.Error, match="the runner"):
        parse_command(text)


@pytest.fixture
def model(tmp_path):
    nodes = (Node("neg", ("x",), "a"), Node("abs", ("a",), "b"), Node("sigmoid", ("b",), "y"))
    graph = Graph((Input("x", "float32", (2, 3)),), nodes, ("y",))
    (path := tmp_path / f"{HOSTILE}.pte").write_bytes(to_pte(graph, "xnnpack"))
    return tt.load(path)


@pytest.mark.parametrize("name", ["corpus/xnnpack-external_weights", "exported/portable-cache"])
def test_weights_and_state_reach_the_runner(link, name):
    report = tt.check(tt.load(DATA / name / "model.pte"), runner=stand_in(link))
    assert report.ok, report
    assert "own bytes" in report.ran


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("wrong", "wrong value"),
        ("second", "wrong value"),
        ("crash", "crashed"),
        ("lost", "device lost"),
    ],
)
def test_a_remote_fault_is_a_finding_at_its_call(link, model, fault, kind):
    (finding,) = tt.check(model, runner=stand_in(link, fault)).findings
    assert (finding.kind, finding.op, finding.origin) == (kind, "abs", "xnnpack0[1] Abs")


def test_a_runner_that_is_not_there_is_an_error_and_no_finding(link, model):
    with pytest.raises(LinkError, match="cannot start"):
        tt.check(model, runner=f"{link} /no/such/runner")


def test_a_login_that_fails_says_why(ssh, model):
    with pytest.raises(LinkError, match="Permission denied"):
        tt.check(model, runner=stand_in(ssh.replace("/user", "/host")))


def fuzz(runner, folder, *options):
    arguments = ["--backend=executorch-xnnpack", "--ops=abs", "--seed=1", "--sizes=small", "-n1"]
    files = ["--out", folder / "found", "--json", folder / "r.json"]
    status = run_here("fuzz", *arguments, "--runner", runner, *files, *options)
    return status, json.loads((folder / "r.json").read_text())


def test_a_campaign_finds_a_planted_fault_that_replays(link, tmp_path):
    status, result = fuzz(stand_in(link, "wrong"), tmp_path, "--examples=2", "--shrink-seconds=0")
    assert status == 1
    assert {x["op"] for x in result["findings"]} == {"abs"}
    case = result["findings"][0]["case"]
    to_paste = Path(result["findings"][0]["markdown"]).read_text()
    assert "--runner RUNNER" in to_paste
    assert not any(x in to_paste for x in ("127.0.0.1", "stand", str(tmp_path)))
    replay = ["replay", case, "--backend=executorch-xnnpack", "--runner"]
    assert [run_here(*replay, stand_in(link, x)) for x in ("wrong", None)] == [1, 0]


def test_a_remote_hang_is_a_finding(link, tmp_path):
    graph = Graph((Input("x", "float32", (3,)),), (Node("abs", ("x",), "y"),), ("y",))
    case = tt.Case(graph, tt.Options(), ([np.ones(3, np.float32)],))
    (tmp_path / "a.case").write_bytes(dumps(case))
    options = ["--backend=executorch-xnnpack", "--timeout=1", "--json", tmp_path / "r.json"]
    assert (
        run_here("replay", tmp_path / "a.case", "--runner", stand_in(link, "hang"), *options) == 1
    )
    assert "hung" in (tmp_path / "r.json").read_text()


def test_a_dropped_link_is_an_error_that_keeps_the_case_in_hand(link, tmp_path):
    # It gives wrong answers, until the link drops while the failure is being reduced.
    (script := tmp_path / "run").write_text(
        f'echo >>{tmp_path}/runs; [ "$(wc -l <{tmp_path}/runs)" -lt 5 ] || kill -HUP 0\n'
        f'env {stand_in(fault="wrong")} "$@"'
    )
    status, result = fuzz(f"{link} sh {script}", tmp_path, "--examples=1")
    assert status not in (0, 1)
    assert "link to the runner" in result["error"]
    (finding,) = result["findings"]
    assert finding["kind"] == "wrong value"
    assert load_case(Path(finding["case"])).graph.nodes


def test_the_gpu_is_named_from_either_kind_of_listing():
    used = 'Using "B" with driver: "libb.so"\n'
    listed = "deviceName = A\ndriverInfo = 1\ndeviceName = B\ndriverInfo = Mesa 25\n"
    assert vulkan_device(used + listed) == "B, driver Mesa 25"
    assert vulkan_device(listed) == "one of A, B"
    android = '"deviceName" : "Mali-G78",\n"driverInfo" : "v1.r38p1",\n'
    assert vulkan_device(android) == "Mali-G78, driver v1.r38p1"
