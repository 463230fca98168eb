"""The MPS blob: each kind of node's fields, and the ATen call that it stands for."""

import struct

from texeltwin.formats.executorch.flat import (
    BOOL,
    BYTES,
    F32,
    I32,
    I64,
    TEXT,
    U64,
    Field,
    Number,
    Schema,
    Table,
    Union,
    Vector,
)
from texeltwin.formats.executorch.schemas import each

MAGIC = b"MP00"
# Magic, then the data's offset and size. The flatbuffer follows.
HEADER = struct.Struct("<4x4sQQ")
# The id of a tensor that a node reads, or -1 for none. A result's field is named out...
OPERAND = Number("i")
OPERANDS = Vector(OPERAND)
_DTYPES = "float16 float32 float64 bfloat16 int4 int8 int16 int32 int64 uint4 uint8 uint16 uint32"
_DTYPE = Number("h", names=dict(enumerate([*_DTYPES.split(), "uint64", "bool"], 1)))
_INTS = Vector(I32)


class Call(Table):
    """`call` is an ATen op followed by the fields that are its arguments; `a,b` makes a list."""

    def __init__(self, call: str, /, **fields: Field | None) -> None:
        super().__init__(**fields)
        op, *self.arguments = call.split()
        self.op = [f"aten.{op}.default", f"aten.{op}", op][op.count(".")]


def _one(op: str, /, **rest: Field | None) -> Call:
    arguments = " ".join(name for name, kind in rest.items() if kind)
    return Call(f"{op} x {arguments}", x=OPERAND, out=I32, **rest)


def _two(op: str, /, **rest: Field) -> Call:
    return Call(f"{op} x y {' '.join(rest)}", x=OPERAND, y=OPERAND, out=I32, **rest)


def _unary(kinds: str) -> dict[str, Table]:
    return {kind: _one(kind.lower()) for kind in kinds.split()}


def _full(call: str) -> Call:
    return Call(call, x=OPERAND if " x " in call else None, out=I32, shape=_INTS, fill=F32)


def _pool(call: str, indices: Field | None) -> Call:
    return Call(
        call,
        x=OPERAND,
        **each(I32, "kernel_h kernel_w stride_h stride_w left right top bottom"),
        **each(I32, "dilation_h dilation_w"),
        **each(BOOL, "ceil_mode count_include_pad"),
        divisor=I32,
        out=I32,
        out_indices=indices,
    )


_CONV = Call(
    "conv2d x weight bias stride_h,stride_w top,left dilation_h,dilation_w groups",
    **each(OPERAND, "x weight bias"),
    out=I32,
    **each(I32, "stride_w stride_h dilation_w dilation_h groups left right top bottom"),
)
_WINDOW = "x kernel_h,kernel_w stride_h,stride_w top,left"
NODE = Union(
    HardTanh=_one("hardtanh", low=F32, high=F32),
    ReLU=Call("relu x", x=OPERAND, unused=None, out=I32),
    GELU=_one("gelu", approximate=TEXT),
    LeakyReLU=_one("leaky_relu", slope=F32),
    Softmax=_one("softmax.int", dim=I32),
    LogSoftmax=_one("log_softmax.int", dim=I32),
    Add=_two("add.Tensor", alpha=F32),
    Sub=_two("sub.Tensor", alpha=F32),
    Mul=_two("mul.Tensor"),
    Div=_two("div.Tensor_mode", mode=TEXT),
    Fmod=_two("fmod.Tensor"),
    Remainder=_two("remainder.Tensor"),
    Min=_two("minimum"),
    Max=_two("maximum"),
    Pow=_two("pow.Tensor_Tensor"),
    Atan2=_two("atan2"),
    BitwiseAnd=_two("bitwise_and.Tensor"),
    BitwiseOr=_two("bitwise_or.Tensor"),
    BitwiseXor=_two("bitwise_xor.Tensor"),
    Minimum=_two("minimum"),
    **_unary("Exp Exp2 Reciprocal Sqrt Neg Log Log10 Log2 Erf Floor Ceil Rsqrt Sigmoid Sin Sign"),
    **_unary("Cos Tan Abs Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh"),
    BitwiseNot=_one("bitwise_not"),
    **_unary("Isnan Isinf Round"),
    LogicalNot=_one("logical_not"),
    MatMul=_two("matmul"),
    Addmm=Call(
        "addmm bias x y beta alpha", **each(OPERAND, "bias x y"), out=I32, beta=F32, alpha=F32
    ),
    Full=_full("full shape fill"),
    FullLike=_full("full_like x fill"),
    Clamp=Call("clamp x low high", x=OPERAND, out=I32),
    Where=Call("where.self condition x y", **each(OPERAND, "condition x y"), out=I32),
    IndexSelect=_one("index_select", dim=I32, index=OPERAND),
    Embedding=_two("embedding"),
    IndexTensor=Call("index.Tensor x indices", x=OPERAND, indices=OPERANDS, out=I32),
    IndexPut=Call(
        "index_put x indices y", x=OPERAND, indices=OPERANDS, shape=None, y=OPERAND, out=I32
    ),
    Scatter=_one("scatter.src", dim=I64, index=OPERAND, source=OPERAND),
    Mean=_one("mean.dim", count=None, dims=_INTS, keepdim=BOOL),
    Permute=_one("permute", count=None, order=_INTS),
    View=_one("view", count=None, shape=_INTS),
    Expand=_one("expand", count=None, shape=_INTS),
    Cat=Call("cat pieces dim", pieces=OPERANDS, out=I32, dim=I32),
    Squeeze=_one("squeeze.dims", dims=_INTS),
    Unsqueeze=_one("unsqueeze", dim=I32),
    Select=_one("select.int", dim=I32, index=I32),
    Slice=_one("slice.Tensor", **each(I64, "dim start end step")),
    PixelShuffle=_one("pixel_shuffle", factor=I32),
    SplitWithSizes=Call(
        "split_with_sizes x sizes dim", x=OPERAND, outs=_INTS, sizes=_INTS, dim=I32
    ),
    Cast=Call("alias x", x=OPERAND, out=I32, dtype=_DTYPE),
    Conv2D=_CONV,
    DepthwiseConv2D=_CONV,
    Eq=_two("eq.Tensor"),
    Ne=_two("ne.Tensor"),
    Ge=_two("ge.Tensor"),
    Gt=_two("gt.Tensor"),
    Le=_two("le.Tensor"),
    Lt=_two("lt.Tensor"),
    BatchNorm=Call(
        "_native_batch_norm_legit_no_training x weight bias mean variance momentum eps",
        **each(OPERAND, "x mean variance weight bias"),
        **each(F32, "momentum eps"),
        **each(I32, "out_2 out out_3"),
    ),
    LayerNorm=Call(
        "native_layer_norm x shape weight bias eps",
        x=OPERAND,
        shape=_INTS,
        **each(OPERAND, "weight bias"),
        eps=F32,
        **each(I32, "out_2 out out_3"),
    ),
    MaxPool2DWithIndices=_pool(
        f"max_pool2d_with_indices {_WINDOW} dilation_h,dilation_w ceil_mode", I32
    ),
    AvgPool2D=_pool(f"avg_pool2d {_WINDOW} ceil_mode count_include_pad divisor", None),
    ConstantPadND=_one("constant_pad_nd", pad=_INTS, fill=F32),
    Arange=Call("arange.start_step start end step", out=I32, **each(F32, "start end step")),
    DequantizePerChannelGroup=Call(
        "quantized_decomposed.dequantize_per_channel_group.default "
        "x scales zeros low high stored group",
        x=OPERAND,
        out=I32,
        **each(OPERAND, "scales zeros"),
        **each(I32, "low high"),
        stored=None,
        group=I32,
    ),
)
_TENSOR = Table(
    dtype=_DTYPE, rank=I32, sizes=_INTS, size=U64, inline=Table(value=BYTES), offset=U64
)
MPS = Schema(
    Table(
        version=TEXT,
        nodes=Vector(Table(op=NODE, limits=Table(low=F32, high=F32))),
        values=Vector(_TENSOR),
        **each(_INTS, "inputs outputs constants"),
    ),
    (MAGIC,),
)
