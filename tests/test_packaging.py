import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = ("reference", "accelerated", "shaders", "formats", "backends", "fuzz")


def test_the_wheel_holds_every_module_and_shader(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT,
        source,
        symlinks=True,
        ignore=shutil.ignore_patterns(".*", "tests", "build", "*.egg-info"),
    )
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    paths = [
        path
        for folder in (*FOLDERS, "texeltwin/cli", "texeltwin/reports")
        for path in (ROOT / folder).rglob("*")
    ]
    wanted = {
        "texeltwin/" + str(path.relative_to(ROOT)).removeprefix("texeltwin/")
        for path in paths
        if path.is_file() and path.suffix != ".pyc"
    }
    assert wanted <= set(zipfile.ZipFile(*tmp_path.glob("*.whl")).namelist())


@pytest.mark.parametrize(
    ("arguments", "allowed"), [(["--help"], set()), (["layout", "2,5,3,3"], {"numpy"})]
)
def test_quick_commands_import_nothing_heavy(arguments, allowed):
    command = [sys.executable, "-X", "importtime", "-m", "texeltwin", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    heavy = {"cffi", "hypothesis", "jinja2", "numpy", "pytest", "torch", "vulkan"}
    assert heavy & {line.split()[-1] for line in log.splitlines()} == allowed
