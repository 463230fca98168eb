import itertools
import json

import pytest
from graphs import texeltwin
from model_files import CORPUS

MODEL = CORPUS / "vulkan-dynamic_conv/model.pt2"


def test_profile_gives_each_shaders_time_and_a_trace(tmp_path):
    done = texeltwin("profile", MODEL, "--json", "a.json", "--trace", "b.json", cwd=tmp_path)
    result, trace = (json.loads((tmp_path / name).read_text()) for name in ("a.json", "b.json"))
    assert done.returncode == 0
    assert result["devices"][0] in done.stdout
    assert all(x["shader"] in done.stdout for x in result["shaders"])
    assert sum(x["seconds"] for x in result["shaders"]) == pytest.approx(result["seconds"])
    events = [x for x in trace["traceEvents"] if x["ph"] == "X"]
    assert len(events) == sum(x["dispatches"] for x in result["shaders"])
    assert [x["args"]["origin"] for x in events if "depthwise" in x["name"]] == ["s.2"]
    assert all(b["ts"] == pytest.approx(a["ts"] + a["dur"]) for a, b in itertools.pairwise(events))
