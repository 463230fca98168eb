"""A finding ends small, and the same on every run."""

import random

import numpy as np
from commands import overlay

from texeltwin.formats.case import dumps, load_case
from texeltwin.fuzz import campaign
from texeltwin.fuzz.campaign.results import Results
from texeltwin.fuzz.generate.seeded import CaseDrawer
from texeltwin.fuzz.settings import Settings


def test_a_shrink_tries_the_same_cases_on_every_run():
    def tried():
        drawer, cases = CaseDrawer(["convolution"]), []
        recipe, first = drawer.fresh(random.Random(0))

        def fails(case):
            cases.append(dumps(case))
            return sum(map(np.size, case.steps[0])) > 20

        assert fails(first)
        drawer.shrink(recipe, fails, 60)
        return cases

    assert len(first := tried()) > 50
    assert tried() == first


def test_tensors_are_cut_down_where_hypothesis_stalls(tmp_path, monkeypatch):
    monkeypatch.setattr(CaseDrawer, "shrink", lambda *_: None)
    shaders = overlay(tmp_path, "indexing.glsl", "min(size - start, 4)", "min(size - start + 1, 4)")
    options = {"shaders": shaders, "shrink_seconds": 60, "max_findings": 1, "out": tmp_path / "out"}
    settings = Settings(1, None, 100, ("convolution",), **options)
    campaign.run(results := Results(settings))
    (found,) = results.findings.values()
    case = load_case(found.path)
    assert {x.size for x in (*case.steps[0], *case.graph.constants.values())} == {1}
