"""The examples in the pages on models, layouts and users' own checks, with the files they name."""

import re
import shlex
import shutil
import textwrap
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from graphs import texeltwin
from model_files import CORPUS

import texeltwin as tt
from texeltwin.reference import Layout

ROOT = Path(__file__).parent.parent
ADD = """#version 450
layout(binding = 0, rgba32f) uniform writeonly image3D t_out;
layout(binding = 1) uniform sampler3D t_in;
layout(binding = 2) uniform sampler3D t_other;
layout(binding = 3) uniform Sizes { ivec4 out_sizes; };
layout(push_constant) uniform Block { float alpha; };
layout(local_size_x_id = 0, local_size_y_id = 1, local_size_z_id = 2) in;
layout(constant_id = 3) const int out_layout = 0;
void main() {
  ivec3 at = ivec3(gl_GlobalInvocationID), limits = out_sizes.xyz;
  limits[out_layout >> 16] = (limits[out_layout >> 16] + 3) / 4;
  if (any(greaterThanEqual(at, limits * ivec3(1, 1, out_sizes.w)))) return;
  imageStore(t_out, at, texelFetch(t_in, at, 0) + alpha * texelFetch(t_other, at, 0));
}
"""


def blocks(page, language="python"):
    fenced = re.findall(r"```(\w*)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    return [text for kind, text in fenced if kind == language]


@pytest.fixture
def names(tmp_path, monkeypatch):
    """What the examples take as given, in a folder that holds a model and its inputs."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(CORPUS / "vulkan-dynamic_conv/model.pte", tmp_path)
    shutil.copy(CORPUS / "vulkan-dynamic_conv/io.npz", "inputs.npz")
    x = np.load("inputs.npz")["run0_in0"]
    return {"tt": tt, "np": np, "Layout": Layout, "Path": Path, "x": x}


@pytest.mark.parametrize("page", ["checking-a-model.md", "layouts.md", "reports.md"])
def test_commands(page, names):
    lines = [line for block in blocks(page, "") for line in block.splitlines()]
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("texeltwin ")]
    assert commands
    for command in commands:
        done = texeltwin(*command)
        assert done.returncode == 0, done.stderr
        assert all(Path(word).exists() for word in command if word.endswith((".svg", ".html")))


def test_checking_a_model(names):
    (example,) = blocks("checking-a-model.md")
    exec(example, names := names | {"graph": tt.load("model.pte")})
    assert names["report"].drift


def test_model_files(names):
    folder = CORPUS / "vulkan-external_weights"
    shutil.copy(folder / "model.pte", "model.pte")
    shutil.copy(*folder.glob("*.ptd"), "model.ptd")
    exec("\n".join(blocks("formats.md")), names)
    assert tt.load("model.pte").largest_sizes == names["graph"].largest_sizes


def test_from_pytorch():
    first, recorded, cache, kept, rule = blocks("pytorch.md")
    exec(first, names := {"module": torch.nn.Linear(3, 2), "x": torch.ones(4, 3)})
    assert names["y"].shape == (4, 2)
    names["module"].forward = lambda x: x * 2 if x.shape[0] > 1 else x * 3
    exec(recorded, names)
    with pytest.raises(tt.Error):
        tt.from_torch(names["program"]).output_shapes((1, 3))
    block = torch.nn.Sequential(torch.nn.Sequential(OrderedDict(wo=torch.nn.Linear(3, 3))))
    network = torch.nn.Sequential(OrderedDict(block=block, lm_head=torch.nn.Linear(3, 2)))
    names["graph"] = tt.from_torch(network, (names["x"],))
    exec(kept, names)
    np.testing.assert_allclose(names["model"](names["x"])[0], network(names["x"]).detach(), 0, 1e-6)
    exec(
        f"def forward(self, x, position):\n{textwrap.indent(cache, ' ')} return +self.cache", names
    )
    module = type("Cache", (torch.nn.Module,), {"forward": names["forward"]})()
    module.register_buffer("cache", torch.zeros(2048))
    graph = tt.from_torch(module, (torch.ones(2), torch.tensor([0])))
    (held,) = tt.compile(graph, "reference")(torch.ones(2), torch.tensor([7]))
    assert np.flatnonzero(held).tolist() == [7, 8]
    assert rule in (ROOT / "formats/aten/elementwise.py").read_text()


def test_testing_your_layout(names):
    faulty, dumps = blocks("testing-your-layout.md")
    with pytest.raises(tt.Mismatch) as caught:
        exec(faulty, names)
    assert [f"{caught.value}\n"] == blocks("testing-your-layout.md", "")
    Layout(names["x"].shape).pack(names["x"]).tofile("texture.bin")
    exec(dumps, names)
    assert "packed_dim=2" in names["matches"][0]


def test_testing_your_shader(names):
    Path("binary_add.glsl").write_text(ADD)
    each = (ROOT / "tests/shaders/each.glsl").read_text()
    Path("exp.glsl").write_text(each.replace("VALUE", "exp(x[i])").replace("[AT]", "[i]"))
    exec("\n".join(blocks("testing-your-shader.md")), names)
    names["test_add"]()
    names["test_exp"]()
