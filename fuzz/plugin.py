"""The pytest plugin. It loads in every run of every user, so it imports nothing until asked."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from texeltwin.fuzz.printable import one_line, printable
from texeltwin.fuzz.settings import Settings

if TYPE_CHECKING:
    from texeltwin.fuzz.gate.replay import Gate

_COUNTS_PROPERTY = "texeltwin_counts"
_DEVICE_PROPERTY = "texeltwin device"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("texeltwin")
    group.addoption(
        "--texeltwin-device",
        action="append",
        metavar="DEVICE",
        help="A number from `texeltwin devices`, or part of a device's name. "
        "Repeat it to deal xdist's workers out over several devices.",
    )
    group.addoption("--texeltwin-backend", metavar="BACKEND", help="What to replay .case files on.")


def _settings(config: pytest.Config, backend: str | None = None) -> Settings:
    from texeltwin.fuzz.gate.pyproject import find_settings

    settings = find_settings(config.rootpath)
    settings = settings.overridden(backend=backend or settings.backend)
    devices = config.getoption("texeltwin_device") or [settings.device]
    worker = getattr(config, "workerinput", {}).get("workerid", "gw0")
    return replace(settings, device=devices[int(worker.removeprefix("gw")) % len(devices)])


@pytest.fixture(scope="session")
def texeltwin_device(pytestconfig: pytest.Config) -> str:
    """This worker's Vulkan device, to pass as `device=`. With none, tests fail and do not skip."""
    from texeltwin.accelerated.vulkan.instance import Instance

    device = str(_settings(pytestconfig).device or 0)
    with contextlib.closing(Instance()) as instance:
        instance.choose(device)
    return device


_GATE = pytest.StashKey["Gate"]()


def _gate(config: pytest.Config) -> "Gate":
    """One child process replays all the cases of a pytest process, and may crash without it."""
    from texeltwin.fuzz.child_process import ChildProcess
    from texeltwin.fuzz.gate.replay import Gate

    if _GATE not in config.stash:
        settings = _settings(config, config.getoption("texeltwin_backend"))
        config.add_cleanup((stack := contextlib.ExitStack()).close)
        child = stack.enter_context(ChildProcess(settings.target, settings.timeout))
        config.stash[_GATE] = Gate(child, settings)
    return config.stash[_GATE]


class CaseItem(pytest.Item):
    def runtest(self) -> None:
        from texeltwin.fuzz.gate.replay import Grade
        from texeltwin.reference.errors import Error

        try:
            gate = _gate(self.config)
            outcome = gate.replay(self.path)
        except Error as error:
            raise pytest.fail.Exception(printable(str(error)), pytrace=False) from None
        self.user_properties.append((_DEVICE_PROPERTY, one_line(gate.child.info.description)))
        self.user_properties.append((_COUNTS_PROPERTY, outcome.tally.element_counts))
        if outcome.grade == Grade.KNOWN:
            pytest.xfail(printable(outcome.detail))
        if outcome.grade != Grade.PASSED:
            pytest.fail(printable(outcome.detail), pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, one_line(self.path.name)


class CaseFile(pytest.File):
    def collect(self) -> list[CaseItem]:
        return [CaseItem.from_parent(self, name="replay")]


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> CaseFile | None:
    if file_path.suffix != ".case":
        return None
    file = CaseFile.from_parent(parent, path=file_path)
    # pytest prints a test's ID as it is.
    return CaseFile.from_parent(parent, path=file_path, nodeid=one_line(file.nodeid))


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """Print the devices and counts. They come from the reports, since xdist's workers had them."""
    # Each phase of a test repeats its properties.
    reports = (x for own in terminalreporter.stats.values() for x in own)
    calls = (x for x in reports if getattr(x, "when", "") == "call")
    replays = [x for x in (dict(call.user_properties) for call in calls) if _DEVICE_PROPERTY in x]
    if not replays:
        return
    from texeltwin.fuzz.verdicts.tally import Tally

    for device in sorted({x[_DEVICE_PROPERTY] for x in replays}):
        terminalreporter.write_line(f"texeltwin replayed cases on {device}")
    terminalreporter.write_line(Tally.total(Tally(**x[_COUNTS_PROPERTY]) for x in replays).summary)
