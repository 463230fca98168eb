"""Text from files and backends stays text, on the terminal and in reports."""

import io
import json
import subprocess
import sys
import unicodedata
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from commands import run_here

import texeltwin as tt
from texeltwin.backends.reference import ReferenceBackend
from texeltwin.formats.case import Case, dumps
from texeltwin.fuzz.printable import printable
from texeltwin.reference import Graph, Input, Node, Options
from texeltwin.reports.progress import Line
from texeltwin.reports.terminal import escape_output

NASTY = "\x1b[2J\x07\r\x08\x7f\x9b\u202e\u2066[/bold]:smile:"
SHOWN = r"\x1b[2J\x07\r\x08\x7f\x9b\u202e\u2066[/bold]:smile:"
X = np.float32([300])


class Rude(ReferenceBackend):
    description = f"a device {NASTY}"
    support = tt.Support(["neg", "mul"], ["float32"])

    def compile(self, graph, options):
        if any(node.op == "mul" for node in graph.nodes):
            raise RuntimeError(f"a message {NASTY}")
        return super().compile(graph, options)


def square(origin):
    return Graph(
        (Input("x", "float32", (1,)),), (Node("mul", ("x", "x"), "y", {}, origin),), ("y",)
    )


@pytest.fixture
def case(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = Path(NASTY.replace("/", "") + ".case")
    path.write_bytes(dumps(Case(square(NASTY), Options(), ([X],))))
    return path


def assert_escaped(text):
    assert not set(text) & set("\x1b\x07\r\x08\x7f\x9b\u202e\u2066")
    assert r"\x1b" in text


def test_every_control_is_escaped_and_no_letter_is():
    bidi = ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")
    for character in map(chr, range(0x10000)):
        category = unicodedata.category(character)
        if category in ("Cc", "Cs") or unicodedata.bidirectional(character) in bidi:
            assert character == "\n" or printable(character).isprintable()
            assert printable(character).isascii()
        elif character.isprintable():
            assert printable(character) == character


@pytest.mark.parametrize(
    "command",
    [
        ["check", "{}", "--backend=test_terminal:Rude"],
        ["profile", "{}"],
        ["profile", "{}.missing"],
        ["replay", "{}.missing"],
        ["replay", ".", "--device={}"],
        ["layout", "2,3", "--storage={}"],
    ],
)
def test_no_command_prints_a_control_character(case, capsys, command):
    run_here(*(word.format(case) for word in command))
    assert_escaped("".join(capsys.readouterr()))


@pytest.mark.parametrize(
    "command",
    [["replay", "."], ["fuzz", "--seed=1", "--examples=20", "--shrink-seconds=0", "--html=r.html"]],
)
def test_a_backend_s_words_are_escaped_in_every_report(case, capsys, command):
    reports = ["--junit=r.xml", "--markdown=r.md", "--json=r.json"]
    assert run_here(*command, "--backend=test_terminal:Rude", *reports) == 1
    printed = capsys.readouterr().out
    assert f"a device {SHOWN}" in printed
    for text in (printed, *(x.read_bytes().decode() for x in Path().glob("r.*[ld]"))):
        assert_escaped(text)
    assert ElementTree.parse("r.xml").find(".//property").get("value") == f"a device {SHOWN}"
    assert json.loads(Path("r.json").read_text())["devices"] == [Rude.description]


def test_a_name_cannot_forge_a_line(case, capsys):
    graph = square(f"{NASTY}\nno findings")
    case.write_bytes(dumps(Case(graph, Options(), ())))
    np.save("x.npy", X)
    assert run_here("check", case, "--inputs=x.npy", "--precision=fp16", "--backend=reference") == 1
    for text in (
        capsys.readouterr().out,
        str(tt.check(graph, X, precision="fp16", backend="reference")),
    ):
        assert rf"overflow: mul {SHOWN}\nno findings" in text
        assert "\nno findings" not in text


def test_a_live_line_moves_the_cursor_but_its_text_does_not(monkeypatch):
    screen = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    screen.isatty = lambda: True
    monkeypatch.setattr("sys.stdout", screen)
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr("os.environ", {"TERM": "xterm", "COLUMNS": "200"})
    escape_output()
    line = Line()
    with line.live:
        line.show(f"shown {NASTY}", 0)
        line.say(f"said {NASTY}")
        print(f"warned {NASTY}", file=sys.stderr)
    text = screen.buffer.getvalue().decode()
    assert all(f"{how} {SHOWN}" in text for how in ("shown", "said", "warned"))
    assert "\x1b[2K" in text


def test_pytest_prints_none_either(case):
    Path("test_terminal.py").write_bytes(Path(__file__).read_bytes())
    Path("commands.py").write_bytes(
        (Path(__file__).parents[1] / "support/commands.py").read_bytes()
    )
    Path("cases").mkdir()
    case.rename("cases" / case)
    options = ["cases", "-rA", "--color=no", "--texeltwin-backend=test_terminal:Rude"]
    done = subprocess.run([sys.executable, "-m", "pytest", *options], capture_output=True)
    assert done.returncode == 1
    assert f"a device {SHOWN}" in done.stdout.decode()
    assert_escaped(done.stdout.decode())
