"""The HTML report, read as a browser's parser would read it."""

import os
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from graphs import chain, conv_attrs, texeltwin, whole

import texeltwin as tt
from texeltwin.backends.registry import Target
from texeltwin.formats.case import Case, dumps
from texeltwin.fuzz import campaign
from texeltwin.fuzz.campaign.results import Results
from texeltwin.fuzz.checks.model.report import Report
from texeltwin.fuzz.settings import Settings
from texeltwin.fuzz.verdicts.error_map import MAX_CELLS, Level, of_values
from texeltwin.fuzz.verdicts.finding import Finding
from texeltwin.fuzz.verdicts.tally import Tally
from texeltwin.fuzz.verdicts.verdict import NodeResult
from texeltwin.reference import Graph, Input, Layout, Node, Options
from texeltwin.reference.estimate import Estimate
from texeltwin.reports.html import campaign_page, check_page
from texeltwin.shaders import BUILT_IN

MARKUP = '</pre></title><script>alert(1)</script><img src="x"> &amp; {{ 7 * 7 }} %s'


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text, self.pictures = set(), "", {}
        self.feed(source)
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        self.tags.add(tag)
        self.text += " "
        assert "src" not in attrs
        assert attrs.get("href", "#").startswith("#")
        if tag == "svg":
            self._picture = self.pictures.setdefault(attrs["aria-label"].strip(), {})
        elif tag == "path":
            self._picture[attrs["class"]] = re.findall(r"M(\d+) (\d+)", attrs["d"])

    def handle_data(self, data):
        self.text += data

    def counts(self, label):
        return {level: len(cells) for level, cells in self.pictures[label].items()}


def planted(folder, file, old, new):
    text = (BUILT_IN / file).read_text()
    assert old in text
    (folder / file).write_text(text.replace(old, new, 1))
    return folder


def test_a_check_maps_its_fault_and_keeps_names_as_text(tmp_path):
    shaders = planted(tmp_path, "float_math.glsl", "return -x;", "return x;")
    nodes = (Node("neg", (MARKUP,), "y", {}, MARKUP), Node("exp", ("y",), "z", {}, "later"))
    x = np.zeros((5, 2, 3), np.float32)
    x[4, 1, 2] = 7
    model = tmp_path / os.fsdecode(b"<img> \xff.case")
    graph = Graph((Input(MARKUP, "float32", x.shape),), nodes, ("z",))
    model.write_bytes(dumps(Case(graph, Options(), ())))
    np.save(tmp_path / "x.npy", x)
    options = ["--inputs", "x.npy", "--storage", "texture_3d", "--packed", "channels"]
    options += ["--shaders", shaders, "--html", "a.html"]
    done = texeltwin("check", model, *options, cwd=tmp_path, errors="replace")
    assert done.returncode == 1, done.stderr
    page = Page((tmp_path / "a.html").read_text())
    assert not page.tags & {"script", "img", "link"}
    assert f"wrong value: neg {MARKUP} in elementwise.comp" in page.text
    (replay,) = (x.strip() for x in done.stdout.splitlines() if "texeltwin replay" in x)
    assert replay in page.text
    assert "never reached: 1 exp (later)" in page.text
    assert page.counts("Tensor space 3") == page.counts("Tensor space 0") == {"EXACT": 6}
    assert page.pictures["Tensor space 4"]["FAR"] == [("20", "10")]
    assert page.counts("Texel space 1") == {"PADDING": 18, "EXACT": 5, "FAR": 1}
    assert page.pictures["Texel space 1"]["FAR"] == [("88", "10")]
    assert "[4, 1, 2] (2, 1, 1), 0 7 -7 0" in page.text


@pytest.mark.parametrize(
    ("file", "old", "new", "op"),
    [
        ("conv_prepack.comp", "channel >= group_inputs", "channel > group_inputs", "prepack"),
        ("indexing.glsl", "min(size - start, 4)", "min(size - start + 1, 4)", "upload"),
    ],
)
def test_a_wrong_layout_is_mapped_with_its_padding(tmp_path, file, old, new, op):
    x, weight = whole(2, 3, 2, 2) + 4, whole(2, 3, 2, 2) + 4
    step = ("convolution", ("x", "w", None), conv_attrs())
    graph, shaders = (
        chain({"x": x}, step, constants={"w": weight}),
        planted(tmp_path, file, old, new),
    )
    report = tt.check(graph, x, storage="texture_3d", packed_dim=2, shaders=shaders)
    (finding,) = report.findings
    page = Page(check_page(report, "model", Target(shaders=shaders), 60))
    assert (finding.kind, finding.op) == ("wrong layout", op)
    assert {"FAR", "NOT_FINITE"} & set(page.counts(f"Texel space {finding.texel[2]}"))
    assert f"{finding.texel}, {finding.lane} " in page.text.partition("First wrong")[2]


class OffByOne:
    """A black box whose negation is wrong in its last element. It aborts if given a 99."""

    description, support = MARKUP, tt.Support(ops=["neg"], dtypes=["float32"], max_nodes=1)

    def compile(self, graph, options):
        self._model = tt.compile(graph, "reference")
        return self

    def run(self, arguments):
        if any(np.any(x == 99) for x in arguments):
            os.abort()
        outputs = self._model(*arguments)
        for output in outputs:
            output.flat[output.size - 1 :] += 1
        return outputs

    def reset(self):
        self._model.reset()

    def close(self):
        pass


def test_a_campaign_shows_findings_bounds_and_what_it_missed(tmp_path):
    shaders = planted(tmp_path, "float_math.glsl", "return -x;", "return x;")
    settings = Settings(
        1, None, 30, ("neg", "exp"), shaders=shaders, shrink_seconds=0, out=tmp_path
    )
    campaign.run(results := Results(settings))
    results.finish()
    source = campaign_page(results)
    page, table = Page(source), source.partition("By op")[2].partition("<table")[2]
    assert f"texeltwin replay {next(iter(results.findings.values())).path} --shaders" in page.text
    assert "First wrong" in page.text
    assert f"{results.tally.bound_used['exp']:.1%}" in table
    assert table.count("<i></i>") == len(results.unreached()) > 0
    assert "conv_depthwise.comp" in page.text.partition("Shaders that never ran")[2]


def test_a_black_box_has_no_texel_space_and_a_crash_costs_only_its_map(tmp_path):
    results = Results(Settings(1, ops=("neg", "abs"), backend="test_html:OffByOne", out=tmp_path))
    results.receive({"tally": {"graphs": 3, "coverage": {"op neg": 3}}})
    for op, x in (("crashes", np.full(3, 99.0)), ("passes", np.ones(0)), ("fails", np.ones(3))):
        x = x.astype(np.float32)
        case = Case(chain({"x": x}, ("neg", ("x",), {})), Options(), ([x], None, [x]))
        finding = vars(Finding("wrong value", "wrong", op, value="y0"))
        found = {"finding": finding, "case": dumps(case), "size": [1], "intermittent": False}
        results.receive({"found": found})
    page = Page(campaign_page(results))
    assert re.findall(r"No error map: (.*?) on a second run", page.text) == [
        "the backend crashed",
        "the fault did not repeat",
    ]
    assert page.pictures.keys() == {"Tensor space"}
    assert page.counts("Tensor space") == {"EXACT": 2, "FAR": 1}
    assert "script" not in page.tags
    assert "Ops that never ran: 1 abs" in page.text


def test_a_device_that_cannot_be_opened_costs_only_the_map():
    x = np.ones(1, np.float32)
    case = Case(chain({"x": x}, ("neg", ("x",), {})), Options(), ([x],))
    report = Report(
        "a device", [[]], [Finding("wrong value", "wrong", "neg", value="y0")], case=case
    )
    page = Page(check_page(report, "model", Target(device="no such device"), 60))
    assert "y0: float32[1] = neg(x)" in page.text
    assert "No error map: no device matches" in page.text


def test_a_campaign_that_checked_nothing_does_not_look_clean(tmp_path):
    assert "Nothing was checked" in campaign_page(Results(Settings(1, out=tmp_path)))


def test_a_campaign_shows_what_cut_it_short_and_what_it_excused(tmp_path):
    results = Results(Settings(1, out=tmp_path))
    known = {"known": {"wrong value exp": 2}, "reasons": {"wrong value exp": MARKUP}}
    results.receive({"tally": Tally(graphs=3).plain(), "lost": ["gw1"], **known})
    results.error = "the disk is full"
    page = Page(campaign_page(results))
    assert "No findings, but the run did not finish" in page.text
    assert "the disk is full A worker was lost: gw1" in page.text
    assert f"wrong value exp 2 {MARKUP}" in page.text


def test_each_kind_of_element_has_its_level():
    got = np.array([1, 1.05, 1.5, 9, np.nan, 9, np.nan], np.float32)
    true, bound = np.array([1] * 6 + [np.nan]), np.array([0.1] * 5 + [np.inf, 0])
    cells = of_values(got, Estimate(true, bound), None).tensor.cells
    names = ["EXACT", "WITHIN", "NEAR", "FAR", "NOT_FINITE", "UNJUDGED", "EXACT"]
    assert [Level(x).name for x in cells.flat] == names


@pytest.mark.parametrize("storage", ["buffer", "texture_3d"])
@pytest.mark.parametrize("shape", [(), (300_001,), (1, 2049, 7, 7), (2, 3, 223, 225)])
def test_one_wrong_element_shows_in_a_small_picture(shape, storage):
    got = np.zeros(shape, np.float32)
    expected = Estimate.exact(got.copy())
    got.flat[-1] = 1
    found = of_values(got, expected, Layout(shape, 2, storage))
    for picture in (found.tensor, found.memory):
        assert picture.cells.size <= MAX_CELLS
        assert np.count_nonzero(picture.cells == Level.FAR) == 1
        assert Level.FAR in picture.cells[-1, -1]


def test_a_large_model_gives_a_small_page_that_keeps_its_worst_rows():
    rows = {
        f"v{i}": NodeResult(
            f"v{i}", ("add",), f"layer{i}.", (1,), "float32", True, "buffer", (), 0, 1e-6 * i
        )
        for i in range(20_000)
    }
    source = check_page(Report("a device", [[]], rows=rows), "model", Target(), 1)
    assert len(source) < 200_000
    assert "the worst 400 of 20,000" in source
    assert "layer19999." in source
    assert "layer0." not in source
