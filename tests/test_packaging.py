import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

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
    paths = [path for folder in (*FOLDERS, "texeltwin/cli") for path in (ROOT / folder).rglob("*")]
    wanted = {
        "texeltwin/" + str(path.relative_to(ROOT)).removeprefix("texeltwin/")
        for path in paths
        if path.suffix in (".py", ".comp", ".glsl")
    }
    assert wanted <= set(zipfile.ZipFile(*tmp_path.glob("*.whl")).namelist())


def test_help_imports_nothing_heavy():
    script = (
        "import sys, texeltwin.cli; sys.exit(bool({'numpy', 'torch', 'vulkan'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
