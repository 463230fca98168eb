"""Ways to run the command line, and a fault to plant for it."""

import json
import subprocess
import sys
import time
from unittest import mock

import pytest

from texeltwin import cli
from texeltwin.shaders import BUILT_IN


def run_here(*arguments):
    """In this process, which saves starting one. Gives the exit status."""
    with (
        mock.patch("sys.argv", ["texeltwin", *map(str, arguments)]),
        mock.patch("signal.signal"),
        pytest.raises(SystemExit) as stop,
    ):
        cli.main()
    return stop.value.code


def overlay(folder, file="float_math.glsl", old="return -x;", new="return x;"):
    """A folder for `--shaders`. By default, `neg` is wrong in it."""
    text = (BUILT_IN / file).read_text()
    assert old in text
    (folder / "shaders").mkdir(exist_ok=True)
    # As an editor on Windows would save it.
    (folder / "shaders" / file).write_text(text.replace(old, new, 1), "utf-8-sig", newline="\r\n")
    return folder / "shaders"


class Running:
    """A campaign in `folder` against the faulty `neg`, once it has saved its first case."""

    def __init__(self, folder, *arguments):
        self._folder = folder
        options = ["--ops=neg", "--seed=1", "--shaders", overlay(folder).name, "--json=r.json"]
        self.process = subprocess.Popen(
            [sys.executable, "-m", "texeltwin", "fuzz", *options, *arguments],
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            process_group=0,
        )
        while self.process.poll() is None and not list(folder.glob("findings/*.case")):
            time.sleep(0.02)

    def result(self):
        """Its JSON, and what it printed. This also waits for its workers, which share the pipe."""
        try:
            printed, _ = self.process.communicate(timeout=120)
        finally:
            self.process.kill()
        assert self.process.returncode == 1, printed
        return json.loads((self._folder / "r.json").read_text()), printed
