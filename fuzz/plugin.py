"""The pytest plugin. It loads in every run of every user, so it imports nothing until asked."""

from contextlib import closing

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("texeltwin").addoption(
        "--texeltwin-device",
        action="append",
        metavar="DEVICE",
        help="A number from `texeltwin devices`, or part of a device's name. "
        "Repeat it to deal xdist's workers out over several devices.",
    )


@pytest.fixture(scope="session")
def texeltwin_device(pytestconfig: pytest.Config) -> str:
    """This worker's Vulkan device, to pass as `device=`. With none, tests fail and do not skip."""
    from texeltwin.accelerated.instance import Instance

    devices: list[str] = pytestconfig.getoption("texeltwin_device") or ["0"]
    worker = getattr(pytestconfig, "workerinput", {}).get("workerid", "gw0")
    device = devices[int(worker.removeprefix("gw")) % len(devices)]
    with closing(Instance()) as instance:
        instance.choose(device)
    return device
