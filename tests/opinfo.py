"""Runs the samples of PyTorch's OpInfo database through our importer and backends.

`python tests/opinfo.py` runs them all and prints the counts. See docs/pytorch.md.
"""

import argparse
import collections
import contextlib
import difflib
import functools
import operator
import random
import sys
import time
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from opinfo_entries import ENTRIES, skip_reason
from torch import fx
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import texeltwin as tt
from texeltwin.backends.registry import Target, open_backend
from texeltwin.formats.torch.decompose import mutates
from texeltwin.formats.torch.fx import Converter
from texeltwin.reference.dtypes import DTYPES, narrow
from texeltwin.reference.estimate import Estimate
from texeltwin.reference.interpreter import Values, estimate, walk
from texeltwin.reference.protocol import Options
from texeltwin.reference.rewrite import in_precision

INFOS = {info.full_name: info for info in op_db if info.full_name in ENTRIES}
# The share of samples that go through torch.export, and that get shaders of their own.
EXPORTED = 0.01


@dataclass
class Case:
    info: object
    dtype: str
    number: int
    sample: object

    def __str__(self):
        return f"{self.info.full_name} {self.dtype} #{self.number}: {self.sample.summary()}"

    @functools.cached_property
    def _flat(self):
        return pytree.tree_flatten((self.sample.input, self.sample.args, self.sample.kwargs))

    @property
    def tensors(self):
        return [x for x in self._flat[0] if isinstance(x, torch.Tensor)]

    def __call__(self, *tensors):
        leaves, spec = self._flat
        given = iter(tensors)  # Cloned, because a few ops write into their operands.
        leaves = [next(given).clone() if isinstance(x, torch.Tensor) else x for x in leaves]
        first, args, kwargs = pytree.tree_unflatten(leaves, spec)
        results = pytree.tree_leaves(self.info.op(first, *args, **kwargs))
        return [x for x in results if x is not None]


def cases(name, dtype):
    info, torch_dtype = INFOS[name], getattr(torch, dtype)
    if torch_dtype in info.supported_dtypes("cpu"):
        # Finding a test's name to seed by would walk the stack for every sample.
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        samples = list(info.sample_inputs_func(info, "cpu", torch_dtype, False))
        yield from (Case(info, dtype, number, sample) for number, sample in enumerate(samples))


class Recorder(TorchDispatchMode):
    """Writes down the ATen calls of an eager run, as export would but far faster.

    In inference mode it sees composite ops such as `linear` whole, as export does.
    """

    def __init__(self, tensors):
        super().__init__()
        self.graph, self.root, self.nodes, self.alive = fx.Graph(), torch.nn.Module(), {}, []
        for i, tensor in enumerate(tensors):
            self.note(self.graph.placeholder(f"x{i}"), tensor)

    def note(self, node, result):
        node.meta["val"] = result
        self.alive.append(result)
        if isinstance(result, torch.Tensor):
            self.nodes[id(result)] = node
        elif isinstance(result, list | tuple):
            for i, item in enumerate(result):
                self.note(self.graph.call_function(operator.getitem, (node, i)), item)

    def node(self, tensor):
        if id(tensor) not in self.nodes:
            self.root.register_buffer(name := f"c{len(self.alive)}", tensor)
            self.note(self.graph.get_attr(name), tensor)
        return self.nodes[id(tensor)]

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        operands = pytree.tree_map_only(torch.Tensor, self.node, (args, kwargs or {}))
        result = op(*args, **kwargs or {})
        self.note(self.graph.call_function(op, *operands), result)
        return result


def traced(case):
    """The sample's graph, or None if it needs what only export does."""
    tensors = [x.detach() for x in case.tensors]  # Distinct objects, even if one is used twice.
    recorder = Recorder(tensors)
    with torch.inference_mode(), recorder:
        results = case(*tensors)
    nodes = list(recorder.graph.nodes)
    reads_data = any(isinstance(node.meta["val"], int | float) for node in nodes)
    if reads_data or any(map(mutates, nodes)):
        return None
    recorder.graph.output(pytree.tree_map_only(torch.Tensor, recorder.node, results))
    recorder.root.graph = recorder.graph
    converter = Converter()
    inputs = [converter.input(f"x{i}", x) for i, x in enumerate(tensors)]
    return converter.finish(converter.run(recorder.root, inputs))


def estimates(graph, arrays):
    values = Values(graph, arrays, Estimate.exact)
    return walk(graph, graph.infer(arrays), values, estimate)[0]


def close(got, want):
    """By element, at PyTorch's default tolerance for the dtype."""
    rtol, atol = torch.testing._comparison.default_tolerances(torch.from_numpy(want))
    return np.isclose(got, want, rtol, atol, equal_nan=True) if rtol else got == want


def problem(outputs, wanted, exact, bounds):
    """An element must be close to PyTorch's answer, or both must lie within our finite bound.

    PyTorch's fp16 kernels round more often than ours, so its answer in float64 counts too.
    """
    if len(outputs) != len(wanted):
        return f"{len(outputs)} outputs, not {len(wanted)}"
    for i, (got, want) in enumerate(zip(outputs, wanted)):
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return f"output {i} is {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
        fine = close(got, want)
        if fine.all():
            continue
        bound = bounds()[i]
        for answer in (want, narrow(exact()[i], want.dtype)):
            within = bound.accepts(got) & bound.accepts(answer) & np.isfinite(bound.error)
            fine = fine | close(got, answer) | within
        if not fine.all():
            at = tuple(map(int, np.argwhere(~fine)[0]))
            reference = f"{bound.value[at]} ± {bound.error[at]:.2g}"
            return f"output {i} at {at} is {got[at]}, not {want[at]} (reference {reference})"
    return None


def _as_array(result):
    tensor = torch.as_tensor(result)
    wide = tensor.dtype in (torch.float64, torch.bfloat16)
    return (tensor.float() if wide else tensor).numpy(force=True)


def eager(case, widened=False):
    tensors = [x.double() if widened and x.is_floating_point() else x for x in case.tensors]
    results = list(map(_as_array, case(*tensors)))
    # PyTorch leaves the contents of an empty tensor open, and we promise zeros.
    return list(map(np.zeros_like, results)) if "empty" in case.info.name else results


def run(case, backends, exported=False):
    """For each backend, "passed", "skipped: why" or "failed: how"."""
    try:
        graph = None if exported else traced(case)
        graph = graph or tt.from_torch(lambda *x: case(*x), case.tensors)
    except tt.Error as error:
        reason = skip_reason(str(error))
        return dict.fromkeys(backends, f"skipped: {reason}" if reason else f"failed: {error}")
    graph = in_precision(graph, "fp32") if graph.replaced_dtypes else graph
    arrays, wanted = list(map(_as_array, case.tensors)), eager(case)
    exact = functools.cache(lambda: eager(case, widened=True))
    bounds = functools.cache(lambda: estimates(graph, arrays))
    verdicts = {}
    for name in backends:
        options = Options(specialized=None if exported else ())
        try:
            with contextlib.closing(open_backend(Target(name)).compile(graph, options)) as program:
                found = problem(program.run(arrays), wanted, exact, bounds)
        except tt.Error as error:
            found = str(error)
        verdicts[name] = f"failed: {found}" if found else "passed"
    return verdicts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entries", nargs="*", default=sorted(INFOS), help="OpInfo names")
    parser.add_argument("--backends", default="reference,vulkan")
    parser.add_argument("--dtypes", default=",".join(DTYPES))
    options = parser.parse_args()
    for name in options.entries:
        if name not in INFOS:
            like = [x for x in INFOS if name in x] or difflib.get_close_matches(name, INFOS)
            parser.error(f"no entry is named {name!r}. Like it: {', '.join(like) or 'none'}")
    if not set(options.dtypes.split(",")) <= set(DTYPES):
        parser.error(f"--dtypes must be among {','.join(DTYPES)}")
    warnings.simplefilter("ignore")
    backends, draw, start = options.backends.split(","), random.Random(0), time.monotonic()
    counts = {name: collections.Counter() for name in backends}
    for name in options.entries:
        for dtype in options.dtypes.split(","):
            for case in cases(name, dtype):
                for twin, verdict in run(case, backends, draw.random() < EXPORTED).items():
                    failed = verdict.startswith("failed")
                    counts[twin]["failed" if failed else verdict] += 1
                    if failed:
                        print(f"{twin} {case}\n  {verdict}", flush=True)
    print(f"{len(options.entries)} entries in {time.monotonic() - start:.0f} s")
    status = 0
    for twin, verdicts in counts.items():
        print(f"{twin}: {verdicts.total()} samples")
        for verdict, count in verdicts.most_common():
            print(f"{count:8} {count / verdicts.total():7.2%}  {verdict}")
        # With no samples nothing was checked, which is not a pass.
        status |= verdicts["failed"] > 0 or verdicts["passed"] < 0.95 * max(verdicts.total(), 1)
    return status


if __name__ == "__main__":
    sys.exit(main())
