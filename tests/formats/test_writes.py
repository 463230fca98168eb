"""A write in place reaches every alias, and state lasts between calls."""

import copy

import numpy as np
import pytest
import torch
from exported import Net
from importing import assert_agrees, both_ways, imported, randn
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import texeltwin as tt
from texeltwin.reference import UnsupportedError

VIEWS = {
    "dropout": lambda y: F.dropout(y, 0.5, training=False),
    "einsum": lambda y: torch.einsum("ij->ji", y),
    "flat": lambda y: y.reshape(-1),
    "copy": lambda y: y.t().reshape(-1),
    "same dtype": lambda y: y.float().type_as(y),
    "diagonal": lambda y: y.diagonal(1),
    "piece": lambda y: y.chunk(2, 1)[1].t()[1:],
    "windows": lambda y: y.unfold(1, 2, 2),
}


@both_ways
@pytest.mark.parametrize("name", VIEWS)
def test_a_write_goes_through_a_view_in_both_directions(name, route):
    def function(x):
        y = x - 1
        view = VIEWS[name](y)
        view.relu_()
        y.mul_(3)
        return y, view * 1

    model = tt.compile(imported(route, function, (randn(7, 4),), [{0: Dim.AUTO}]), "reference")
    for rows in (7, 5):
        assert_agrees(model, function, randn(rows, 4))


@both_ways
def test_a_call_that_writes_two_tensors(route):
    def function(x):
        y, at = x + 1, torch.empty(4, dtype=torch.int64)
        torch.max(x, 0, out=(y[0], at))
        return y, at

    x = randn(3, 4)
    assert_agrees(tt.compile(imported(route, function, (x,)), "reference"), function, x)


@both_ways
def test_a_write_to_overlapping_elements_is_refused(route):
    with pytest.raises(UnsupportedError, match="overlap"):
        imported(route, lambda x: (x + 1).unfold(0, 2, 1).add_(1), (randn(4),))


def stateful(step):
    module = Net(step, buffer=torch.zeros(4))
    module.plain, module.list, module.array = torch.zeros(4), [torch.zeros(4)], np.zeros(1)
    module.count, module.none, module.set = 0, None, set()
    return module


def by_attribute(m, x):
    old, m.plain = m.plain, m.plain + x
    return old, m.plain * 1


def by_data(m, x):
    m.buffer.data = m.buffer + x
    return m.buffer * 1


def in_list(m, x):
    m.list[0] = m.list[0] * 0.5 + x
    return m.list[0] * 1


def logs(m, x):
    m.count += 1
    m.list.append(x.shape)
    m.last = x * 2
    return x + 1


def caches(m, x):
    if m.none is None:
        m.none = torch.arange(4.0)
    return x + m.none


@pytest.mark.filterwarnings("error:The tensor attribute")
@pytest.mark.parametrize("step", [by_attribute, by_data, in_list, logs, caches])
def test_what_forward_assigns_lasts_between_calls(step):
    module = stateful(step)
    model = tt.compile(imported("from_torch", module, (randn(4),)), "reference")
    assert (module.count, module.none, len(module.list)) == (0, None, 1)
    for i in range(3):
        assert_agrees(model, module, randn(4) + i)


def counts(m, x):
    m.count += 1
    return x * (m.count > 100)


def grows(m, x):
    m.plain = torch.cat([m.plain, x])
    return m.plain.sum()


def starts_late(m, x):
    m.none = x if m.none is None else m.none + x
    return m.none * 1


def appends(m, x):
    m.list.append(x)
    return x * (len(m.list) > 100)


def in_array(m, x):
    m.array[0] += 1
    return x * float(m.array[0])


def in_set(m, x):
    m.set.add(len(m.set))
    return x * len(m.set)


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (counts, "count"),
        (grows, "plain"),
        (starts_late, "none"),
        (appends, "list"),
        (in_array, "array"),
        (in_set, "set"),
    ],
)
def test_state_that_a_graph_cannot_hold_is_refused(step, name):
    with pytest.raises(UnsupportedError, match=f"keeps state in {name}"):
        imported("from_torch", stateful(step), (randn(4),))


@both_ways
@pytest.mark.parametrize(
    "layer",
    [
        nn.TransformerEncoderLayer(4, 2, 8, dropout=0.5),
        nn.LSTM(4, 4, 2, dropout=0.5),
        nn.InstanceNorm1d(2, track_running_stats=True),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_training_mode_inside_a_composite_module_is_refused(layer, route):
    module, x = Net(lambda m, x: m.layers[0](x), copy.deepcopy(layer)), randn(3, 2, 4)
    with pytest.raises(UnsupportedError, match=r"\.eval\(\)"):
        imported(route, module, (x,))
    assert_agrees(tt.compile(imported(route, module.eval(), (x,)), "reference"), module, x)
