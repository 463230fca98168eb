"""A seeded share of PyTorch's OpInfo samples. `python tests/opinfo.py` runs them all."""

import random

import numpy as np
import opinfo
import pytest
import torch
from opinfo_entries import ENTRIES
from torch.testing._internal.common_methods_invocations import op_db

from texeltwin.formats import aten
from texeltwin.reference.dtypes import DTYPES
from texeltwin.reference.estimate import Estimate

pytestmark = pytest.mark.filterwarnings("ignore")
# A new shader costs far more than a sample does, so Vulkan gets only some of the entries.
ON_VULKAN = 0.25


@pytest.mark.parametrize("name", sorted(opinfo.INFOS))
def test_samples_agree_with_pytorch(name):
    draw = random.Random(name)
    supported = opinfo.INFOS[name].supported_dtypes("cpu")
    dtype = draw.choice([x for x in DTYPES if getattr(torch, x) in supported])
    backends = ["reference", "torch", *["vulkan"] * (draw.random() < ON_VULKAN)]
    cases = list(opinfo.cases(name, dtype))
    passed, reasons = 0, set()
    # A sample that is skipped does not count among the three.
    for case in draw.sample(cases, len(cases)):
        verdicts = opinfo.run(case, backends, exported=draw.random() < opinfo.EXPORTED)
        assert not [v for v in verdicts.items() if v[1].startswith("failed")], str(case)
        reasons |= set(verdicts.values())
        if (passed := passed + ("passed" in verdicts.values())) == 3:
            break
    if not passed:
        pytest.skip(f"no sample of {name} in {dtype} ran: {'; '.join(sorted(reasons))}")


def test_every_op_with_a_rule_has_its_entry_listed():
    ruled = {name.split(".")[1] for name in aten.RULES if name.startswith("aten.")}
    named = {info.full_name for info in op_db if (info.aten_name or info.name) in ruled}
    # These name an op that has a rule, but their samples call another or need another device.
    others = {"bmm.triton_optimized", "nn.functional.batch_norm.without_cudnn"}
    assert named - ENTRIES - others - {"nn.functional.silu.complex"} == set()


@pytest.mark.parametrize(
    ("got", "error", "passes"),
    [(1.0, 0.0, True), (1.001, 0.0, False), (1.001, 0.01, True), (1.001, np.inf, False)],
)
def test_the_judge_allows_only_a_tolerance_or_a_finite_bound(got, error, passes):
    want = [np.ones(1, np.float32)]
    bounds = [Estimate(np.ones(1), np.full(1, error))]
    found = opinfo.problem([np.float32([got])], want, lambda: want, lambda: bounds)
    assert (found is None) == passes
