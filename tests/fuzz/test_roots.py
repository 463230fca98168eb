"""Which causes are shown as one finding."""

import math

import pytest

from texeltwin.fuzz.reduce.roots import roots
from texeltwin.fuzz.verdicts.finding import Finding, Kind


def wrong(op, *traits, got=1.0, expected=2.0, **more):
    data = "not finite" if {"NaN", "infinity"} & {*traits} else "ordinary"
    return Finding(
        Kind.WRONG_VALUE, "", op, got=got, expected=expected, traits=traits, data=data, **more
    )


def raised(op, message):
    return Finding(Kind.RAISED, f"RuntimeError in load, line 3: at {message}", op)


LARGE = ("integers", "large values")
TOGETHER = [
    [wrong("convolution", "groups"), wrong("convolution", "padding", "groups")],
    [wrong("relu", "NaN", expected=math.nan), wrong("amax", "NaN", expected=math.nan)],
    [wrong(op, *LARGE, got=2**24, expected=2**24 + 1) for op in ("add", "full")],
    [wrong("softmax", "infinity"), wrong("log_softmax", "a batch", "infinity")],
    [wrong("convolution", "resizing", x) for x in ("stride", "dilation")],
    [
        raised("layer_norm", f"Norm.cpp:{i}: it needs a {x}")
        for i, x in enumerate(("weight", "bias"))
    ],
    [raised(op, "Tensor.h:7: the rank is too high") for op in ("add", "slice", "cast")],
]
APART = [
    [wrong("convolution", "groups", kernel=x) for x in ("2-D sliding", "2-D transposed")],
    [wrong("convolution", "groups"), wrong("convolution", "resizing", "groups")],
    [wrong("convolution", x) for x in ("stride", "dilation")],
    [wrong("sigmoid", is_slight=True), wrong("sigmoid", "negative values")],
    [wrong("eq"), wrong("eq", "infinity"), wrong("eq", "NaN"), wrong("eq", "integers")],
    [wrong(op, *LARGE, got=0, expected=2**24 + 1) for op in ("add", "mul")],
    [wrong("neg", shader="a.comp"), wrong("neg", shader="b.comp")],
    [raised("convolution", x) for x in ("Conv.cpp:1: no groups here", "Conv.cpp:2: not dilated")],
    [raised(op, "Vec.h:7: out of bounds") for op in ("sum", "softmax")],
    [raised(op, f"Shaders.cpp:7: none is called {op}") for op in ("add", "slice", "cast")],
]


@pytest.mark.parametrize("findings", TOGETHER, ids=lambda x: x[-1].cause)
def test_true_duplicates_are_merged(findings):
    by_cause = roots(findings)
    assert (len(by_cause), len({*by_cause.values()})) == (len(findings), 1)


@pytest.mark.parametrize("findings", APART, ids=lambda x: x[-1].cause)
def test_other_faults_stay_apart(findings):
    assert len({*roots(findings).values()}) == len(findings)
