"""The kinds of XNNPACK and MPS node that no sample has, in blobs made here, against PyTorch."""

import math

import numpy as np
import pytest
import torch
from model_files import load_bytes, program
from torch.nn import functional as F

from texeltwin.formats.executorch import mps_schema, schemas
from texeltwin.formats.executorch.blob import BlobWriter
from texeltwin.formats.executorch.flat import Record
from texeltwin.reference import UnsupportedError

_rng = torch.Generator().manual_seed(0)


def r(*shape):
    return torch.randn(shape, generator=_rng)


X, Y, IMAGE = r(2, 3, 4), r(3, 4), r(2, 4, 6, 6)
UNIT, POSITIVE = X.tanh() * 0.9, X.abs() + 1.1
A, B = (X * 9).int(), (Y * 9).int()
INDEX, SPECIAL = torch.tensor([2, 0]), torch.tensor([0, math.inf, math.nan])


def dtype_of(x):
    return str(x.dtype).removeprefix("torch.")


def numbered(fields, results):
    """The node's fields with ids for its tensors, its inputs, and every tensor by id."""
    tensors = []

    def number(x):
        if isinstance(x, list):
            return [number(item) for item in x]
        if not isinstance(x, torch.Tensor):
            return x
        tensors.append(x)
        return len(tensors) - 1

    ids = {name: number(x) for name, x in fields.items()}
    inputs = list(tensors)
    return ids | {name: number(x) for name, x in results.items()}, inputs, tensors


def assert_gives(folder, blob, inputs, expected):
    with program(load_bytes(folder, blob)) as compiled:
        outputs = compiled.run([x.numpy() for x in inputs])
    for got, want in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(got, want.numpy(), 1e-5, 1e-5, strict=True)


def unary(kinds, x):
    return [(kind, {"x": x}, getattr(torch, kind.lower())(x)) for kind in kinds.split()]


def window(kernel, stride, top=0, left=0, bottom=0, right=0):
    sizes = dict(zip(("kernel_h", "kernel_w", "stride_h", "stride_w"), (*kernel, *stride)))
    sides = {"top": top, "left": left, "bottom": bottom, "right": right}
    return sizes | sides | {"dilation_h": 1, "dilation_w": 1}


def mps_cases():
    xy, ab, limits = {"x": X, "y": Y}, {"x": A, "y": B}, Record(low=-0.5, high=math.inf)
    weight, depthwise, bias, line, taps = r(6, 2, 3, 2), r(8, 1, 2, 2), r(6), r(1, 2, 7), r(3, 2, 3)
    steps = {"stride_h": 2, "stride_w": 1, "dilation_h": 1, "dilation_w": 2, "top": 1}
    ones = dict.fromkeys(("stride_h", "stride_w", "dilation_h", "dilation_w"), 1) | {"bias": -1}
    places, rows = INDEX[None, :, None].expand(2, 2, 4), X[:, :2] * 2
    stats = {"mean": r(4), "variance": r(4).exp(), "weight": r(4), "bias": r(4)}
    codes, scales, empty = (Y * 9).char(), r(3, 2), torch.empty(0)
    names = ("out", "out_2", "out_3")
    pooled = F.max_pool2d(IMAGE, (3, 2), (2, 3), (1, 0), ceil_mode=True, return_indices=True)
    return [
        *unary("Exp Exp2 Neg Erf Floor Ceil Sigmoid Sin Sign Cos Abs Atan Sinh Cosh Tanh", X),
        *unary("Asinh Round ReLU", X),
        *unary("Reciprocal Sqrt Log Log10 Log2 Rsqrt Acosh", POSITIVE),
        *unary("Tan Asin Acos Atanh", UNIT),
        *unary("Isnan Isinf", SPECIAL),
        *(
            (
                kind,
                {"x": X.round(), "y": Y.round()},
                getattr(torch, kind.lower())(X.round(), Y.round()),
            )
            for kind in ("Eq", "Ne", "Ge", "Gt", "Le", "Lt")
        ),
        *(
            (kind, xy, getattr(torch, kind.lower())(X, Y))
            for kind in ("Mul", "Div", "Fmod", "Remainder", "Min", "Max", "Minimum", "Atan2")
        ),
        ("Div", xy | {"mode": "trunc"}, X.div(Y, rounding_mode="trunc")),
        ("Add", xy | {"alpha": 2}, X + 2 * Y),
        ("Sub", xy | {"alpha": 0.5}, X - 0.5 * Y),
        ("Pow", {"x": POSITIVE, "y": Y}, POSITIVE**Y),
        ("BitwiseAnd", ab, A & B),
        ("BitwiseOr", ab, A | B),
        ("BitwiseXor", ab, A ^ B),
        ("BitwiseNot", {"x": A}, ~A),
        ("LogicalNot", {"x": X > 0}, X <= 0),
        ("HardTanh", {"x": X, "low": -0.25, "high": 0.5}, X.clamp(-0.25, 0.5)),
        ("Clamp", {"x": X, "limits": limits}, X.clamp(-0.5)),
        ("GELU", {"x": X}, F.gelu(X)),
        ("GELU", {"x": X, "approximate": "tanh"}, F.gelu(X, approximate="tanh")),
        ("LeakyReLU", {"x": X, "slope": 0.25}, F.leaky_relu(X, 0.25)),
        ("Softmax", {"x": X, "dim": 1}, X.softmax(1)),
        ("LogSoftmax", {"x": X, "dim": -1}, X.log_softmax(-1)),
        ("MatMul", {"x": X, "y": X.mT}, X @ X.mT),
        (
            "Addmm",
            {"bias": Y[:, 0], "x": Y, "y": Y.T, "beta": 2, "alpha": 3},
            2 * Y[:, 0] + 3 * Y @ Y.T,
        ),
        ("Full", {"shape": [2, 3], "fill": 7}, torch.full((2, 3), 7)),
        ("FullLike", {"x": X, "fill": 1.5}, torch.full_like(X, 1.5)),
        ("Arange", {"start": 1, "end": 8, "step": 3}, torch.arange(1, 8, 3)),
        ("Where", {"condition": X > 0, **xy}, torch.where(X > 0, X, Y)),
        ("IndexSelect", {"x": X, "dim": 1, "index": INDEX}, X[:, INDEX]),
        ("Embedding", {"x": Y, "y": INDEX}, Y[INDEX]),
        ("IndexTensor", {"x": X, "indices": [-1, INDEX]}, X[:, INDEX]),
        ("IndexPut", {"x": X, "indices": [-1, INDEX], "y": rows}, X.index_copy(1, INDEX, rows)),
        (
            "Scatter",
            {"x": X, "dim": 1, "index": places, "source": rows},
            X.scatter(1, places, rows),
        ),
        ("Mean", {"x": X, "dims": [0, -1], "keepdim": True}, X.mean((0, 2), True)),
        ("Permute", {"x": X, "order": [2, 0, 1]}, X.permute(2, 0, 1)),
        ("View", {"x": X, "shape": [-1, 6]}, X.view(-1, 6)),
        ("Expand", {"x": Y, "shape": [2, 3, 4]}, Y.expand(2, 3, 4)),
        ("Cat", {"pieces": [X, rows], "dim": 1}, torch.cat([X, rows], 1)),
        ("Squeeze", {"x": X[:1, :1], "dims": [1]}, X[:1, 0]),
        ("Unsqueeze", {"x": X, "dim": 1}, X[:, None]),
        ("Select", {"x": X, "dim": 1, "index": -1}, X[:, -1]),
        ("Slice", {"x": X, "dim": 2, "start": 1, "end": 4, "step": 2}, X[..., 1::2]),
        ("PixelShuffle", {"x": IMAGE, "factor": 2}, F.pixel_shuffle(IMAGE, 2)),
        ("SplitWithSizes", {"x": X, "sizes": [1, 2], "dim": 1}, {"outs": [X[:, :1], X[:, 1:]]}),
        ("Cast", {"x": X, "dtype": "int32"}, X.int()),
        (
            "ConstantPadND",
            {"x": X, "pad": [1, 0, 0, 2], "fill": 3},
            F.pad(X, (1, 0, 0, 2), value=3),
        ),
        (
            "Conv2D",
            {"x": IMAGE, "weight": weight, "bias": bias, "groups": 2, **steps},
            F.conv2d(IMAGE, weight, bias, (2, 1), (1, 0), (1, 2), 2),
        ),
        (
            "Conv2D",
            {"x": line, "weight": taps, "groups": 1, **ones, "stride_w": 2, "left": 1},
            F.conv1d(line, taps, None, 2, 1),
        ),
        (
            "DepthwiseConv2D",
            {"x": IMAGE, "weight": depthwise, "groups": 4, **ones},
            F.conv2d(IMAGE, depthwise, groups=4),
        ),
        (
            "BatchNorm",
            {"x": IMAGE, **stats, "eps": 0.25},
            dict(zip(names, (F.batch_norm(IMAGE, *stats.values(), eps=0.25), empty, empty))),
        ),
        (
            "LayerNorm",
            {"x": X, "shape": [3, 4], "weight": Y, "bias": -1, "eps": 0.25},
            dict(zip(names, torch.native_layer_norm(X, [3, 4], Y, None, 0.25))),
        ),
        (
            "MaxPool2DWithIndices",
            {"x": IMAGE, **window((3, 2), (2, 3), top=1, bottom=2), "ceil_mode": True},
            dict(zip(("out", "out_indices"), pooled)),
        ),
        (
            "AvgPool2D",
            {"x": IMAGE, **window((3, 2), (2, 3), top=1, bottom=1), "divisor": 5},
            F.avg_pool2d(IMAGE, (3, 2), (2, 3), (1, 0), divisor_override=5),
        ),
        (
            "DequantizePerChannelGroup",
            {"x": codes, "scales": scales, "zeros": -1, "group": 2},
            codes * scales.repeat_interleave(2, 1),
        ),
    ]


MPS_CASES = mps_cases()


def test_every_mps_kind_has_a_case():
    assert {kind for kind, _, _ in MPS_CASES} == set(mps_schema.NODE.members)


@pytest.mark.parametrize(("kind", "fields", "want"), MPS_CASES, ids=[x[0] for x in MPS_CASES])
def test_mps_node(kind, fields, want, tmp_path):
    ids, inputs, tensors = numbered(fields, want if isinstance(want, dict) else {"out": want})
    root = Record(
        nodes=[Record(op=Record(kind=kind, **ids), limits=fields.get("limits"))],
        values=[Record(dtype=dtype_of(x), sizes=x.shape) for x in tensors],
        inputs=range(len(inputs)),
        outputs=range(len(inputs), len(tensors)),
    )
    blob = mps_schema.HEADER.pack(mps_schema.MAGIC, 0, 0) + mps_schema.MPS.encode(root)
    assert_gives(tmp_path, blob, inputs, tensors[len(inputs) :])


def nhwc(x):
    return x.permute(0, 2, 3, 1).contiguous()


def xnnpack_cases():
    image, none, scale = nhwc(IMAGE), schemas.XNN_NONE, r(4)
    weight, spread, mask = r(3, 4, 2, 3), r(4, 3, 2, 3), r(3, 3)
    lopsided = {"x": image, **window((2, 3), (2, 1), top=1, right=2)}
    conv = lopsided | {"bias": none, "groups": 1, "group_inputs": 4, "group_outputs": 3}
    values, places = IMAGE.max(2, keepdim=True)
    padded = F.pad(IMAGE, (0, 2, 1, 0), value=math.nan).unfold(2, 2, 2).unfold(3, 3, 1)
    return [
        ("Copy", {"x": X}, X),
        ("Convert", {"x": X}, X.half()),
        ("ELU", {"x": X, "alpha": 0.5}, F.elu(X, 0.5)),
        ("FullyConnected", {"x": X, "weight": Y.T, "bias": none, "flags": 1}, X @ Y.T),
        ("BatchMatrixMultiply", {"x": X, "y": X, "flags": 1}, X @ X.mT),
        ("GlobalAvgPooling2d", {"x": image}, IMAGE.mean((2, 3))),
        ("StaticMean", {"x": IMAGE, "dims": [0, 2], "flags": 0x40}, IMAGE.mean((0, 2), True)),
        ("StaticMax", {"x": IMAGE, "dims": [1]}, IMAGE.amax(1)),
        ("ApproxGelu", {"x": X}, F.gelu(X, approximate="tanh")),
        ("DepthToSpace2d", {"x": image, "block": 2}, nhwc(F.pixel_shuffle(IMAGE, 2))),
        ("StaticReshape", {"x": X, "shape": [0, 6]}, X.view(-1, 6)),
        (
            "ScaledDotProductAttention",
            {"x": X, "keys": UNIT, "values": POSITIVE, "scale": scale, "mask": mask},
            ((X * scale) @ UNIT.mT + mask).softmax(-1) @ POSITIVE,
        ),
        (
            "ArgMaxPooling2d",
            {"x": image, "kernel_h": 6, "kernel_w": 1},
            {"out": nhwc(values), "out_index": nhwc(places).int()},
        ),
        ("AvgPooling2d", lopsided, nhwc(padded.nanmean((-2, -1)))),
        ("MaxPooling2d", lopsided, nhwc(padded.nan_to_num(-9).amax((-2, -1)))),
        (
            "Conv2d",
            conv | {"weight": nhwc(weight)},
            nhwc(F.conv2d(F.pad(IMAGE, (0, 2, 1, 0)), weight, stride=(2, 1))),
        ),
        (
            "ConvTranspose2d",
            conv | {"weight": nhwc(spread.transpose(0, 1))},
            nhwc(F.conv_transpose2d(IMAGE, spread, stride=(2, 1))[..., 1:, :-2]),
        ),
    ]


def xnnpack_blob(kind, fields, want, quantized=False):
    ids, inputs, tensors = numbered(fields, want if isinstance(want, dict) else {"out": want})
    values = [
        Record(kind="Tensor", dtype=dtype_of(x), sizes=x.shape, id=i, position=i, flags=flags)
        for i, x in enumerate(tensors)
        for flags in [schemas.XNN_INPUT if i < len(inputs) else schemas.XNN_OUTPUT]
    ]
    values = [Record(value=Record(kind="Quantized", value=x) if quantized else x) for x in values]
    nodes = [Record(op=Record(kind=kind, **ids))]
    blob = BlobWriter().wrap(schemas.XNNPACK_MAGIC, schemas.XNNPACK, nodes=nodes, values=values)
    return blob, inputs, tensors[len(inputs) :]


XNNPACK_CASES = xnnpack_cases()


@pytest.mark.parametrize("case", XNNPACK_CASES, ids=[x[0] for x in XNNPACK_CASES])
def test_xnnpack_node(case, tmp_path):
    assert_gives(tmp_path, *xnnpack_blob(*case))


def test_quantized_xnnpack_tensors_are_refused(tmp_path):
    blob, _, _ = xnnpack_blob("Abs", {"x": X}, X, quantized=True)
    with pytest.raises(UnsupportedError, match="quantized"):
        load_bytes(tmp_path, blob)
