"""A hung backend ends with the command that started it."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import texeltwin as tt
from texeltwin.backends.registry import Target
from texeltwin.formats.case import load_case
from texeltwin.fuzz.child_process import ChildProcess

TESTS = Path(__file__).parents[1]
CASE = TESTS / "cases/format-version-1.case"
# Only how long a failing test takes to say so. The hang itself would last for ten minutes.
PATIENCE = 60


def hang():
    """In native code that holds the GIL, deaf to signals, and with a process of its own."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    for pid in (subprocess.Popen(["sleep", "600"]).pid, os.getpid()):
        Path(f"{pid}.pid").touch()
    ctypes.PyDLL(None).sleep(600)


class Hangs:
    description = "it hangs"

    def compile(self, graph, options):
        hang()

    def close(self):
        pass


class HangsInAFork(Hangs):
    support = tt.Support(forks=True)


def hung_processes(folder):
    return [psutil.Process(int(x.stem)) for x in folder.glob("*.pid")]


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def comes_true(condition):
    end = time.monotonic() + PATIENCE
    while not condition() and time.monotonic() < end:
        time.sleep(0.02)
    return condition()


def survivors(processes):
    comes_true(lambda: not any(map(is_running, processes)))
    left = list(filter(is_running, processes))
    for process in left:
        process.kill()
    return left


@contextlib.contextmanager
def hung(folder, arguments, count):
    """Python with these arguments, once `count` backends hang, and then all that it started."""

    def default_signals():
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    paths = os.pathsep.join(sys.path)
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": paths},
        process_group=0,
        preexec_fn=default_signals,
    ) as process:
        try:
            assert comes_true(lambda: len(list(folder.glob("*.pid"))) == 2 * count)
            yield process, psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()


HANGS = "test_hung_backend:Hangs"
FUZZ = ["-m", "texeltwin", "fuzz", "--backend", HANGS]
SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL]


@pytest.mark.parametrize(
    ("arguments", "number"),
    [
        *((FUZZ, x) for x in SIGNALS),
        *(([*FUZZ, "-n2"], x) for x in SIGNALS),
        ([*FUZZ[:-1], f"{HANGS}InAFork"], signal.SIGKILL),
        ([*FUZZ[:-1], "test_hung_backend:hang"], signal.SIGINT),
        (["-m", "texeltwin", "replay", CASE, "--backend", HANGS], signal.SIGTERM),
        (["-m", "texeltwin", "check", CASE, "--backend", HANGS], signal.SIGHUP),
        (["-m", "pytest", CASE, "--texeltwin-backend", HANGS], signal.SIGINT),
    ],
)
def test_nothing_outlives_a_signal(tmp_path, arguments, number):
    with hung(tmp_path, arguments, 2 if "-n2" in arguments else 1) as (process, started):
        assert set(hung_processes(tmp_path)) <= set(started)
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
        assert survivors(started) == []
        assert process.wait(PATIENCE) != 0


def test_ctrl_c_ends_a_driver_that_hangs_in_the_command_s_own_process(tmp_path):
    program = """
import ctypes, pathlib
from texeltwin import cli
from texeltwin.accelerated.vulkan.device import Device

def deadlock(*_):
    pathlib.Path("1.pid").touch(), pathlib.Path("2.pid").touch()
    lock, library = ctypes.create_string_buffer(128), ctypes.PyDLL(None)
    library.pthread_mutex_lock(lock), library.pthread_mutex_lock(lock)

Device.submit = deadlock
cli.main()
"""
    with hung(tmp_path, ["-c", program, "profile", CASE], 1) as (process, _):
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == -signal.SIGINT


def test_an_exception_while_waiting_ends_the_backend_in_a_process_that_lives_on(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    started = []

    def interrupt():
        started[:] = hung_processes(tmp_path)
        if len(started) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ChildProcess(Target(HANGS), waiting=interrupt).judge(load_case(CASE))
    assert survivors(started) == []
