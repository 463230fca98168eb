"""The program, its weight files and the Vulkan and XNNPACK blobs, for reading and for writing."""

import struct

from texeltwin.formats.executorch.flat import (
    BOOL,
    BYTES,
    F32,
    F64,
    I8,
    I32,
    I64,
    TEXT,
    U8,
    U32,
    U64,
    Field,
    Number,
    Schema,
    Table,
    Union,
    Vector,
)


def each(kind: Field, names: str) -> dict[str, Field]:
    return dict.fromkeys(names.split(), kind)


def _holding(kind: Field) -> Table:
    return Table(value=kind)


def _list(item: Number) -> Table:
    return _holding(Vector(item))


# The program (.pte) and its weights (.ptd).

# From byte 8 of each: magic, length, ..., the start of the segments.
PROGRAM_HEADER = struct.Struct("<4s12xQ")
WEIGHTS_HEADER = struct.Struct("<4s20xQ")
SCALAR_TYPE = Number(
    "b",
    names=dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32"]))
    | {7: "float64", 9: "complex64", 11: "bool", 15: "bfloat16"},
)
_SEGMENTS = Vector(Table(offset=U64, size=U64))
_NAMED = Vector(Table(key=TEXT, segment=U32))
_OFFSETS = Table(segment=U32, offsets=Vector(U64))
_VALUE = Union(
    Null=Table(),
    Int=_holding(I64),
    Bool=_holding(BOOL),
    Double=_holding(F64),
    Tensor=Table(
        dtype=SCALAR_TYPE,
        storage_offset=I32,
        sizes=Vector(I32),
        dim_order=Vector(U8),
        requires_grad=None,
        data=U32,
        allocation=Table(arena=U32, offset_low=U32, offset_high=U32),
        layout=None,
        dynamic=I8,
        extra=Table(mutable_segment=U64, name=TEXT, external=I8),
    ),
    String=_holding(TEXT),
    IntList=_list(I64),
    DoubleList=_list(F64),
    BoolList=_list(BOOL),
    TensorList=_list(I32),
    OptionalTensorList=_list(I32),
)
_CALL = Table(index=I32, args=Vector(I32))
_INSTRUCTION = Union(
    Kernel=_CALL, Delegate=_CALL, Move=Table(source=I32, target=I32), Jump=Table(), Free=Table()
)
_PLAN = Table(
    name=TEXT,
    metadata=None,
    values=Vector(_holding(_VALUE)),
    inputs=Vector(I32),
    outputs=Vector(I32),
    chains=Vector(
        Table(inputs=Vector(I32), outputs=Vector(I32), steps=Vector(_holding(_INSTRUCTION)))
    ),
    operators=Vector(Table(name=TEXT, overload=TEXT)),
    delegates=Vector(
        Table(
            id=TEXT,
            blob=Table(in_segment=I8, index=U32),
            specs=Vector(Table(key=TEXT, value=BYTES)),
        )
    ),
    arena_sizes=Vector(I64),
)
PROGRAM = Schema(
    Table(
        version=U32,
        plans=Vector(_PLAN),
        inline_constants=Vector(_holding(BYTES)),
        inline_blobs=Vector(_holding(BYTES)),
        segments=_SEGMENTS,
        constants=_OFFSETS,
        mutable=Vector(_OFFSETS),
        named=_NAMED,
    ),
    (b"ET12",),
)
_LAYOUT = Table(dtype=I8, sizes=Vector(I32), dim_order=Vector(U8))
WEIGHTS = Schema(
    Table(
        version=U32, segments=_SEGMENTS, named=Vector(Table(key=TEXT, segment=U32, layout=_LAYOUT))
    ),
    (b"FT01",),
)
# ExecuTorch 0.6 gave other fields the same identifier. Its tensors lie side by side in a segment.
WEIGHTS_0_6 = Schema(
    Table(
        version=U32,
        alignment=U32,
        tensors=Vector(
            Table(key=TEXT, dtype=None, sizes=None, dim_order=None, segment=U32, offset=U64)
        ),
        segments=_SEGMENTS,
        named=_NAMED,
    ),
    WEIGHTS.identifiers,
)
# Only that release has a fourth field.
WEIGHTS_PROBE = Schema(
    Table(version=None, second=None, third=None, fourth=U32), WEIGHTS.identifiers
)

# What the Vulkan and XNNPACK blobs share.

# Magic, this header's length, the flatbuffer's offset and size, the data's offset and size.
BLOB_HEADER = struct.Struct("<4x4sHIIIQ")
# With this offset, a constant is found by its key.
BY_KEY = 2**64 - 1
_CONSTANTS = Vector(Table(offset=U64, size=U64, key=TEXT))

# Vulkan.

VULKAN_MAGIC = b"VH00"
_VULKAN_DTYPES = ["bool", "uint8", "int8", "int32", "float16", "float32", "float64", "int64"]
VULKAN_DTYPE = Number("b", names=dict(enumerate(_VULKAN_DTYPES)))
VULKAN_STORAGE = Number("B", 255, {0: "buffer", 1: "texture_3d", 2: "texture_2d", 255: None})
VULKAN_LAYOUT = Number("B", 255, {0: "width", 1: "height", 2: "channels", 255: None})
_VULKAN_VALUE = Union(
    Null=Table(),
    Int=_holding(I64),
    Double=_holding(F64),
    Bool=_holding(BOOL),
    Tensor=Table(
        dtype=VULKAN_DTYPE,
        sizes=Vector(U32),
        constant=I32,
        memory=I32,
        storage=VULKAN_STORAGE,
        layout=VULKAN_LAYOUT,
        staging_dtype=Number("b", 127, {**VULKAN_DTYPE.names, 127: None}),
        persistent=BOOL,
    ),
    IntList=_list(I64),
    DoubleList=_list(F64),
    BoolList=_list(BOOL),
    ValueList=_list(I32),
    String=_holding(TEXT),
    SymInt=_holding(I32),
)
VULKAN = Schema(
    Table(
        version=TEXT,
        calls=Vector(Table(node_id=U32, name=TEXT, args=Vector(I32))),
        values=Vector(_holding(_VULKAN_VALUE)),
        inputs=Vector(U32),
        outputs=Vector(U32),
        constants=_CONSTANTS,
        shaders=_CONSTANTS,
        storage=VULKAN_STORAGE,
        layout=VULKAN_LAYOUT,
    ),
    (b"VK00",),
)

# XNNPACK.

XNNPACK_MAGIC = b"XH00"
# The id of a tensor that a node reads, and what stands for none.
XNN_OPERAND, XNN_NONE = Number("I"), 2**32 - 1
XNN_INPUT, XNN_OUTPUT = 1, 2
XNN_TRANSPOSED, XNN_TENSORFLOW, XNN_ALIGN_CORNERS, XNN_KEEP_DIMS = 1, 4, 8, 0x40
TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
XNN_DTYPE = Number("h", names={1: "float32", 2: "float16", 12: "int32", 14: "bfloat16"})
# The nodes that are one core op each.
XNN_UNARY = {
    "Abs": "abs",
    "Ceiling": "ceil",
    "Cos": "cos",
    "Exp": "exp",
    "Floor": "floor",
    "Gelu": "gelu",
    "Hardswish": "hardswish",
    "Log": "log",
    "Negate": "neg",
    "ReciprocalSquareRoot": "rsqrt",
    "Sigmoid": "sigmoid",
    "Sin": "sin",
    "SquareRoot": "sqrt",
    "Tanh": "tanh",
}
XNN_BINARY = {
    "Add": "add",
    "Div": "div",
    "Maximum": "maximum",
    "Minimum": "minimum",
    "Multiply": "mul",
    "Subtract": "sub",
}


def _node(operands: str = "x", /, **attributes: Field) -> Table:
    return Table(**attributes, **each(XNN_OPERAND, operands), out=U32, flags=U32)


_ONE, _TWO, _U32S = _node(), _node("x y"), Vector(U32)
_PADDED = each(U32, "top right bottom left kernel_h kernel_w")
_WINDOW = _PADDED | each(U32, "stride_h stride_w dilation_h dilation_w")
_POOL = _node(**_WINDOW)
_CONV = _node(
    "x weight bias", **_WINDOW, **each(U32, "group_inputs group_outputs groups extra_h extra_w")
)
# Each kind reads only as many of the five as its name says.
_CAT = Table(axis=U32, **each(U32, "x0 x1 x2 x3"), out=U32, flags=U32, x4=U32)
XNN_NODE = Union(
    Add=_TWO,
    FullyConnected=_node("x weight bias"),
    Softmax=_ONE,
    Sigmoid=_ONE,
    StaticTranspose=_node(rank=U32, order=_U32S),
    Clamp=_ONE,
    Conv2d=_CONV,
    Div=_TWO,
    StaticResizeBilinear2D=_node(height=U32, width=U32),
    StaticConstantPad=_node(before=_U32S, after=_U32S, fill=F32),
    AvgPooling2d=_POOL,
    Minimum=_TWO,
    DepthwiseConv2d=_CONV,
    MaxPooling2d=_POOL,
    Multiply=_TWO,
    Subtract=_TWO,
    Floor=_ONE,
    Convert=_ONE,
    GlobalAvgPooling2d=_ONE,
    StaticReshape=_node(rank=U32, shape=_U32S),
    ArgMaxPooling2d=Table(**_PADDED, x=XNN_OPERAND, out=U32, out_index=U32, flags=U32),
    SquareRoot=_ONE,
    Ceiling=_ONE,
    Hardswish=_ONE,
    LeakyReLU=_node(slope=F32),
    Maximum=_TWO,
    Negate=_ONE,
    Square=_ONE,
    ELU=_node(alpha=F32),
    Abs=_ONE,
    PReLU=_TWO,
    Concatenate2=_CAT,
    Concatenate3=_CAT,
    Concatenate4=_CAT,
    StaticSlice=_node(rank=U32, offsets=_U32S, sizes=_U32S),
    ScaledDotProductAttention=_node("x keys values scale mask"),
    BatchMatrixMultiply=_TWO,
    Concatenate5=_CAT,
    ConvTranspose2d=_CONV,
    ReciprocalSquareRoot=_ONE,
    Log=_ONE,
    Gelu=_ONE,
    Tanh=_ONE,
    Exp=_ONE,
    Sin=_ONE,
    Copy=_ONE,
    Cos=_ONE,
    ApproxGelu=_ONE,
    DepthToSpace2d=_node(block=U32),
    StaticMean=_node(dims=_U32S),
    StaticMax=_node(dims=_U32S),
)
_XNN_TENSOR = Table(
    dtype=XNN_DTYPE, rank=U32, sizes=_U32S, constant=U32, position=U32, flags=U32, id=U32
)
XNNPACK = Schema(
    Table(
        version=TEXT,
        nodes=Vector(Table(op=XNN_NODE, debug_handle=U32, limits=Table(low=F32, high=F32))),
        values=Vector(_holding(Union(Tensor=_XNN_TENSOR, Quantized=_holding(_XNN_TENSOR)))),
        externals=U32,
        inputs=_U32S,
        outputs=_U32S,
        inline_constants=Vector(_holding(BYTES)),
        buffer_sizes=None,
        constants=_CONSTANTS,
    ),
    (b"XN01", b"XN00"),
)
