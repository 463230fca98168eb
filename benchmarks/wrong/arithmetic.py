"""A NumPy runtime whose arithmetic can be made honest in several ways, and wrong in many."""

from dataclasses import dataclass, field

import numpy as np

from texeltwin.reference.interpreter import Values, evaluate, walk
from texeltwin.reference.ops.convolution import windows

F32 = np.float32


def narrowed(x, bits):
    """Rounded to nearest at that many bits of fraction: 10 for TF32, and 7 for bfloat16."""
    drop = 23 - bits
    rounded = (np.array(x, F32).view(np.uint32) + np.uint32(1 << drop - 1)) >> drop << drop
    return np.where(np.isfinite(x), rounded.view(F32), x)


def _truncated(exact):
    near = exact.astype(F32)
    return np.where(np.abs(near) > np.abs(exact), np.nextafter(near, F32(0)), near)


# Each adds up the last dim of an fp32 array.
def sequential(x):
    return np.add.accumulate(x, -1)[..., -1]


def pairwise(x):
    return np.ascontiguousarray(x).sum(-1)


def _in_parts(x, parts):
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % parts)])
    return padded.reshape(*x.shape[:-1], parts, -1)


def split(x):
    return sequential(sequential(_in_parts(x, 32)))


def _truncating(x):
    total = np.zeros(x.shape[:-1], F32)
    for term in np.moveaxis(x, -1, 0):
        total = _truncated(total.astype(float) + term)
    return total


def truncating(x):
    """In sequence up to 32,768 terms. Python would be too slow for more, so those are split."""
    parts = -(-x.shape[-1] // 32768)
    return _truncating(x if parts == 1 else _truncating(_in_parts(x, parts)))


def in_half(x):
    return sequential(x.astype(np.float16)).astype(F32)


def half_partials(x):
    return pairwise(pairwise(_in_parts(x, 8)).astype(np.float16).astype(F32))


def two_passes(x, add):
    mean = add(x) / F32(x.shape[-1])
    return mean, add((x - mean[..., None]) ** 2)


def welford(x, add):
    """One running mean for up to 32,768 elements, and Chan's formula to merge those."""
    lanes = max(n for n in range(1, -(-x.shape[-1] // 32768) + 1) if x.shape[-1] % n == 0)
    x = x.reshape(*x.shape[:-1], -1, lanes)
    means, sums = np.zeros((2, *x.shape[:-2], lanes), F32)
    for count, term in enumerate(np.moveaxis(x, -2, 0), 1):
        step = term - means
        means = means + step / F32(count)
        sums = sums + step * (term - means)
    mean, total = means[..., 0], sums[..., 0]
    for lane in range(1, lanes):
        step = means[..., lane] - mean
        mean = mean + step / F32(lane + 1)
        total = total + sums[..., lane] + step * step * F32(count * lane / (lane + 1))
    return mean, total


def three_passes(scores, add):
    """The peak of each row, and the sum of its powers."""
    peak = scores.max(-1, keepdims=True)
    return peak, add(np.exp(scores - peak))[..., None]


def online(scores, add):
    peak, total = np.full((*scores.shape[:-1], 1), -np.inf, F32), F32(0)
    for block in np.array_split(scores, -(-scores.shape[-1] // 16), -1):
        new = np.maximum(peak, block.max(-1, keepdims=True))
        safe = np.where(new == -np.inf, 0, new)
        total = total * np.exp(peak - safe) + sequential(np.exp(block - safe))[..., None]
        peak = new
    return peak, total


def _same(x):
    return x


@dataclass(frozen=True)
class Arithmetic:
    """A backend for float graphs with no state. The defaults are plain fp32."""

    order: object = pairwise
    moments: object = two_passes
    normalizer: object = three_passes
    # Applied to the two factors of a product.
    left: object = _same
    right: object = _same
    # Applied to the terms of every sum, which lie along their last dim.
    terms: object = _same
    # By op: a function of its result.
    spoiled: dict = field(default_factory=dict)
    # Of a graph and a node. Where it is false, the node is computed in the plain way.
    where: object = lambda graph, node: True
    description = "NumPy in fp32"

    def _sum(self, x):
        return self.order(self.terms(x))

    def _product(self, a, b):
        a, b = self.left(a), self.right(b)
        if self.order is pairwise and self.terms is _same:
            return a @ b
        return self._sum(a[..., :, None, :] * b.mT[..., None, :, :])

    def matmul(self, a, b, bias, alpha):
        return F32(alpha) * self._product(a, b) + (0 if bias is None else bias)

    def convolution(self, x, weight, bias, stride, padding, dilation, **_):
        padded = np.pad(x, [(0, 0), (0, 0), *zip(padding, padding)])
        patches = windows(padded, weight.shape[2:], stride, dilation).transpose(0, 2, 3, 1, 4, 5)
        rows = patches.reshape(*patches.shape[:3], -1)
        return self.matmul(rows, weight.reshape(len(weight), -1).T, bias, 1).transpose(0, 3, 1, 2)

    def _rows(self, x, dims):
        return np.moveaxis(x, dims, range(-len(dims), 0)).reshape(*np.delete(x.shape, dims), -1)

    def sum(self, x, dims, keepdim):
        return self._sum(self._rows(x, dims))

    def mean(self, x, dims, keepdim):
        rows = self._rows(x, dims)
        return self._sum(rows) / F32(rows.shape[-1])

    def amax(self, x, dims, keepdim):
        return self.terms(self._rows(x, dims)).max(-1)

    def cumsum(self, x, dim):
        return np.add.accumulate(self.terms(x), dim)

    def var(self, x, dims, keepdim, correction):
        rows = self._rows(x, dims)
        return self.moments(rows, self._sum)[1] / F32(rows.shape[-1] - correction)

    def rms_norm(self, x, weight, rank, eps):
        rows = self._rows(x, range(-rank, 0))
        scale = 1 / np.sqrt(self._sum(rows * rows) / F32(rows.shape[-1]) + F32(eps))
        return (rows * scale[..., None]).reshape(x.shape) * (1 if weight is None else weight)

    def layer_norm(self, x, weight, bias, rank, eps):
        rows = self._rows(x, range(-rank, 0))
        mean, squares = self.moments(rows, self._sum)
        scale = 1 / np.sqrt(squares / F32(rows.shape[-1]) + F32(eps))
        normal = ((rows - mean[..., None]) * scale[..., None]).reshape(x.shape)
        return normal * (1 if weight is None else weight) + (0 if bias is None else bias)

    def softmax(self, x, dim):
        rows = np.moveaxis(x, dim, -1)
        peak, total = self.normalizer(rows, self._sum)
        return np.moveaxis(np.exp(rows - peak) / total, -1, dim)

    def attention(self, q, k, v, mask, scale):
        return self._product(self.softmax(self.matmul(q, k.mT, mask, scale), -1), v)

    def compile(self, graph, options):
        return _Program(self, graph)

    def close(self):
        pass


class _Program:
    def __init__(self, arithmetic, graph):
        self._arithmetic, self._graph = arithmetic, graph

    def _step(self, node, metas, values):
        chosen = self._arithmetic if self._arithmetic.where(self._graph, node) else Arithmetic()
        (shape, dtype), kernel = metas[node.output], getattr(chosen, node.op, None)
        with np.errstate(all="ignore"):
            if kernel:
                operands = (x and values[x].astype(F32) for x in node.inputs)
                result = np.reshape(kernel(*operands, **node.attrs), shape)
            else:
                result = evaluate(node, metas, values)
            return np.asarray(chosen.spoiled.get(node.op, _same)(result)).astype(dtype)

    def run(self, arguments):
        values = Values(self._graph, arguments, np.asarray)
        return [
            x.copy() for x in walk(self._graph, self._graph.infer(arguments), values, self._step)[0]
        ]

    def reset(self):
        pass

    def close(self):
        pass
