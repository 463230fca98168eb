"""The figures in docs/formats.md and docs/checking-a-model.md.

python benchmarks/files.py speed            reading and writing
python benchmarks/files.py damage [COUNT]   damaged files, under limits on memory and time
python benchmarks/files.py resnet           `texeltwin check` of ResNet-50, sound and faulty
"""

import argparse
import collections
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
from importlib import resources
from pathlib import Path

import numpy as np
from timing import median_seconds

import texeltwin as tt
from texeltwin.formats.executorch.write import to_pte
from texeltwin.reference import Graph, Input, Node

sys.path.insert(0, str(Path(__file__).parent.parent / "tests/support"))
MEMORY_LIMIT, SECONDS_LIMIT = 1 << 30, 2


def chain(count, width):
    """A linear layer and a ReLU in turn, `count` nodes in all."""
    rng, nodes, constants = np.random.default_rng(0), [], {}
    for i in range(0, count, 2):
        constants[f"w{i}"] = rng.random((width, width), np.float32)
        nodes.append(Node("matmul", (f"x{i}", f"w{i}", None), f"x{i + 1}", {"alpha": 1}))
        nodes.append(Node("relu", (f"x{i + 1}",), f"x{i + 2}"))
    return Graph((Input("x0", "float32", (2, width)),), tuple(nodes), (f"x{count}",), constants)


def save_archive(module, shape, path):
    import torch

    torch.export.save(torch.export.export(module, (torch.randn(shape),)), path)


def speed(folder):
    import torch

    def report(what, path):
        seconds = median_seconds(lambda: tt.load(path), budget=1)
        print(f"load {what}, {path.stat().st_size / 1e6:.1f} MB: {seconds * 1e3:.1f} ms")

    for delegate in ("vulkan", "xnnpack"):
        small = chain(6, 8)
        seconds = median_seconds(lambda: to_pte(small, delegate))  # noqa: B023
        print(f"write {delegate}, 6 nodes: {seconds * 1e3:.2f} ms")
        for count, width in ((50, 1024), (1_000, 4), (10_000, 4)):
            (folder / "model.pte").write_bytes(to_pte(chain(count, width), delegate))
            report(f"{delegate}, {count} nodes", folder / "model.pte")
    layers = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(25)))
    save_archive(layers, (2, 1024), folder / "model.pt2")
    report(".pt2, 25 nodes", folder / "model.pt2")


def damage(folder, count):
    from model_files import SAMPLES, damaged, loads_or_refuses

    class TooSlow(BaseException):
        pass

    def interrupt(*_):
        raise TooSlow

    signal.signal(signal.SIGALRM, interrupt)
    # On top of the address space that is mapped already.
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + MEMORY_LIMIT,) * 2)
    outcomes, slowest = collections.Counter(), 0.0
    for seed in range(count):
        rng, source = random.Random(seed), SAMPLES[seed % len(SAMPLES)].path
        files = [source, *source.parent.glob("*.ptd")]
        victim = rng.choice(files)
        for file in files:
            data = file.read_bytes()
            (folder / file.name).write_bytes(damaged(data, rng) if file == victim else data)
        start = time.perf_counter()
        signal.alarm(SECONDS_LIMIT)
        try:
            outcomes["loaded" if loads_or_refuses(folder / source.name) else "refused"] += 1
        except (Exception, TooSlow) as error:
            outcomes["failed"] += 1
            print(f"seed {seed}, {source}: {error!r}")
        signal.alarm(0)
        slowest = max(slowest, time.perf_counter() - start)
        for file in files:
            (folder / file.name).unlink()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{dict(outcomes)}; the slowest took {slowest:.2f} s, and the peak was {peak} MB")
    return outcomes["failed"] > 0


def resident_bytes(pid):
    """Of a process and its children."""
    try:
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:
        return 0
    return pages * resource.getpagesize() + sum(map(resident_bytes, children))


def timed_check(folder, *arguments):
    """With empty shader caches. Prints what follows the table."""
    cold = {"TEXELTWIN_CACHE": tempfile.mkdtemp(dir=folder), "MESA_SHADER_CACHE_DISABLE": "true"}
    words, start, peak = [sys.executable, "-m", "texeltwin", "check", *arguments], time.time(), 0
    with (folder / "log").open("w") as log:
        child = subprocess.Popen(words, cwd=folder, env=os.environ | cold, stdout=log, stderr=log)
        while child.poll() is None:
            peak = max(peak, resident_bytes(child.pid))
            time.sleep(0.02)
    print(f"check {' '.join(arguments)}: exit {child.returncode}", end=", ")
    print(f"{time.time() - start:.1f} s, {peak / 1e9:.2f} GB")
    print((folder / "log").read_text().split("\n\n")[-1])


def resnet(folder):
    from models import random_model

    save_archive(random_model("resnet50"), (1, 3, 224, 224), folder / "resnet50.pt2")
    (folder / "resnet50.pte").write_bytes(to_pte(tt.load(folder / "resnet50.pt2"), "vulkan"))
    timed_check(folder, "resnet50.pt2")
    timed_check(folder, "resnet50.pte")
    timed_check(folder, "resnet50.pt2", "--precision", "fp16")
    # The residual is lost past channel 2000, which is first reached in module 28, the last stage.
    source = resources.files("texeltwin.shaders").joinpath("epilogue.glsl").read_text()
    (folder / "faulty").mkdir()
    (folder / "faulty/epilogue.glsl").write_text(
        source.replace("if (residual_present())", "if (residual_present() && index.low.z < 2000)")
    )
    timed_check(folder, "resnet50.pt2", "--shaders", "faulty")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("job", choices=["speed", "damage", "resnet"])
    parser.add_argument("count", nargs="?", type=int, default=20_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.job == "damage":
            return damage(Path(name), options.count)
        return {"speed": speed, "resnet": resnet}[options.job](Path(name))


if __name__ == "__main__":
    sys.exit(main())
