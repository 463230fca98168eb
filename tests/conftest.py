import os

import pytest
from hypothesis import HealthCheck, settings

from texeltwin.backends.registry import Target, open_backend

# The tests run on several workers already, and thread pools that spin would starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--adb", action="store_true", help="Reach runners over adb, and not ssh.")


@pytest.fixture(scope="session")
def vulkan():
    """The Vulkan backend under the validation layer, whose every message raises."""
    backend = open_backend(Target(validate=True))
    yield backend
    backend.device.check_messages()
