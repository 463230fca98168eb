"""What campaigns draw, against what the reference accepts and what users ship."""

import itertools
import pickle
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from commands import overlay, run_here

import texeltwin as tt
from texeltwin.backends.reference import ReferenceBackend
from texeltwin.formats.case import dumps, load_case
from texeltwin.fuzz import campaign
from texeltwin.fuzz.campaign.results import Results
from texeltwin.fuzz.generate.cases import Combination
from texeltwin.fuzz.generate.draft import FAMILIES
from texeltwin.fuzz.generate.seeded import CaseDrawer
from texeltwin.fuzz.generate.tiers import Tier, tier_of
from texeltwin.fuzz.settings import Settings
from texeltwin.reference.layout import MAX_RANK
from texeltwin.reference.op import Meta
from texeltwin.reference.ops import OPS
from texeltwin.reference.ops.elementwise import ARITIES
from texeltwin.reference.strides import arrangement


def drawn(op, count, ops=None, tier=Tier()):
    drawer, rng = CaseDrawer(ops or [op]), random.Random(op)
    dtypes = itertools.cycle(OPS[op].dtypes)
    found = (
        drawer.fresh(rng, Combination(op, next(dtypes), "buffer", 0), tier) for _ in range(count)
    )
    return (case for _, case in filter(None, found))


def main_operand(node, metas):
    """Its first tensor or, if it has none, its result."""
    operands = (metas.get(x) for x in node.inputs if isinstance(x, str))
    return next((x for x in operands if isinstance(x, Meta)), metas[node.output])


def refitted(x, rank, fill):
    """With leading entries added or taken away."""
    return ((fill,) * rank + x)[len(x) :]


def accepted_ranks(node, metas):
    """Asks the op's shape rule about this node, with its operands and attributes refitted."""
    old = len(main_operand(node, metas).shape)
    tensors = [x for x in node.inputs if isinstance(metas.get(x), Meta)]
    for rank, count in itertools.product(range(MAX_RANK + 1), {1, len(tensors)}):
        changed = {
            x: metas[x]._replace(shape=refitted(metas[x].shape, rank, 1)) for x in tensors[:count]
        }
        attrs = dict(node.attrs_in(metas))
        for name in attrs.keys() & {"before", "after", "shape"}:
            attrs[name] = refitted(attrs[name], rank, int(name == "shape"))
        shifted = {name: attrs[name] + rank - old for name in attrs.keys() & {"dim"}}
        dims = [{"dims": x} for x in ((), tuple(range(rank)))] if "dims" in attrs else []
        for more in ({}, shifted, *dims):
            other, known = replace(node, attrs=attrs | more), metas | changed
            try:
                known[node.output] = other.infer(known)
            except tt.Error:
                continue
            yield len(main_operand(other, known).shape)


# Ops that share a generator differ only in what they compute.
ELEMENTWISE = ARITIES.keys() - {"abs", "add", "clamp"}


@pytest.mark.parametrize("op", [x for x in OPS if x not in ELEMENTWISE])
def test_every_rank_and_dtype_that_an_op_accepts_is_drawn(op):
    ranks, dtypes, accepted = set(), set(), set()
    for i, case in enumerate(drawn(op, 600)):
        metas = case.graph.bounds
        for node in (x for x in case.graph.nodes if x.op == op):
            ranks.add(len(main_operand(node, metas).shape))
            dtypes.add(node.working_dtype(metas))
            accepted.update(accepted_ranks(node, metas) if i < 20 else ())
        if i >= 20 and ranks >= accepted and dtypes >= set(OPS[op].dtypes):
            break
    assert accepted
    assert ranks >= accepted
    assert dtypes == set(OPS[op].dtypes)


def feeds(cases):
    """Each op, the position of an operand, and the ops that made that, back through a transpose."""
    for case in cases:
        makers = {node.output: node for node in case.graph.nodes}
        for node in case.graph.nodes:
            for i, maker in enumerate(map(makers.get, node.inputs)):
                if maker and maker.op == "permute" and maker.inputs[0] in makers:
                    yield node.op, i, makers[maker.inputs[0]].op
                elif maker:
                    is_weight = maker.inputs[:1] and maker.inputs[0] in case.graph.constants
                    yield node.op, i, f"{maker.op} of a constant" if is_weight else maker.op


@pytest.mark.parametrize(
    ("op", "operand", "makers"),
    [
        ("index_select", 1, {"argmax", "remainder"}),
        ("scatter", 1, {"argmax", "remainder"}),
        ("matmul", 0, {"slice", "constant_pad_nd"}),
        ("matmul", 1, {"dequantize", "permute of a constant"}),
        ("matmul", 2, {"mul of a constant"}),
        ("convolution", 0, {"slice", "constant_pad_nd"}),
    ],
)
def test_the_patterns_that_runtimes_fuse_are_drawn(op, operand, makers):
    ops = sorted({op, "permute", *(x.split()[0] for x in makers)})
    assert {x[2] for x in feeds(drawn(op, 300, ops)) if x[:2] == (op, operand)} >= makers


def test_strided_inputs_survive_a_pipe_and_a_file():
    def ways(case):
        return [arrangement(x) for step in case.steps for x in step or ()]

    cases = [case for case in drawn("convolution", 150) if any(ways(case))]
    kinds = {(x.order, x.gap is None) for case in cases for x in ways(case) if x}
    assert kinds >= {((0, 2, 3, 1), True), ((0, 1, 2, 3), False)}
    for case in cases:
        for again in (pickle.loads(pickle.dumps(case)), load_case(dumps(case))):
            assert ways(again) == ways(case)
            assert dumps(again) == dumps(case)


class Flawed(ReferenceBackend):
    support = tt.Support(["sum", "neg"], ["float32"])

    def compile(self, graph, options):
        program = super().compile(graph, options)
        run = program.run
        program.run = lambda given: run([self.read(x) if np.ndim(x) else x for x in given])
        return program


class IgnoresStrides(Flawed):
    def read(self, x):
        return x.ravel("K").reshape(x.shape)


class StopsAt4096(Flawed):
    def read(self, x):
        return x * (np.indices(x.shape, sparse=True)[int(np.argmax(x.shape))] < 4096)


def found(name, out, sizes, examples):
    options = {"backend": f"{__name__}:{name}", "shrink_seconds": 60, "max_findings": 1}
    settings = Settings(1, examples=examples, sizes=sizes, out=out, **options)
    campaign.run(results := Results(settings))
    return {cause: load_case(x.path) for cause, x in results.findings.items()}


def test_a_backend_that_ignores_strides_is_caught(tmp_path):
    (cause,) = found("IgnoresStrides", tmp_path, "small", 300)
    assert "a strided input" in cause


def test_a_fault_that_needs_a_long_dim_is_found_only_by_large_cases_and_shrinks(tmp_path):
    assert not found("StopsAt4096", tmp_path, "small", 100)
    (case,) = found("StopsAt4096", tmp_path, "all", 1000).values()
    # A sum that loses fewer than four terms is only slightly off, which is another cause.
    assert [x.size for x in case.steps[0]] == [4100]


def test_large_cases_reach_the_sizes_of_real_models():
    def shapes(op):
        for graph in (case.graph for case in drawn(op, 80, tier=Tier(large=True))):
            node = next(x for x in graph.nodes if x.op == op)
            yield [graph.bounds[x].shape for x in node.inputs if isinstance(x, str)]

    products = [(a[-2], a[-1], b[-1]) for a, b, *_ in shapes("matmul")]
    assert any(min(x) >= 64 for x in products)
    assert max(depth for _, depth, _ in products) >= 11008
    assert max(k[-2] for _, k, *_ in shapes("attention")) >= 8192
    lengths = {max(x) for x, *_ in shapes("clone")}
    for edge in (1024, 2048, 4096, 32768, 65536, 2**20):
        assert lengths & set(range(edge - 1, edge + 40))


@pytest.mark.parametrize("shards", [1, 2, 3, 8, 14])
def test_every_shard_gets_every_tier(shards):
    tiers = Counter(tier_of(number, "all", True)[0] for number in range(1, 20000, shards))
    assert set(tiers) == set(itertools.starmap(Tier, itertools.product((False, True), repeat=2)))
    assert {tier_of(number, "small", True)[0] for number in range(200)} == {Tier()}
    assert all(tier_of(number, "large", True)[0].large for number in range(200))


def test_a_release_build_is_what_compile_makes():
    for case in drawn("matmul", 20, tier=Tier(release=True)):
        assert case.options == tt.Options()


def test_a_fault_of_release_builds_alone_is_found(tmp_path, capsys):
    new = "return CHECKED != 0 ? -x : x;"
    options = ["--ops=neg", "--seed=1", "--examples=60", "--shaders", overlay(tmp_path, new=new)]
    assert run_here("fuzz", *options, "--sizes=small") == 0
    assert run_here("fuzz", *options, "--shrink-seconds=0", "--out", tmp_path) == 1
    assert "1 release builds reached" in capsys.readouterr().out


def test_the_families_that_known_failures_name_stay_as_they_are():
    shared = {x for op, x in FAMILIES.items() if x != op.replace("_", " ")}
    assert shared >= {
        *("elementwise", "gather or scatter", "along one dim", "norm"),
        *("pool", "reduction", "arg extreme", "upsample"),
    }
