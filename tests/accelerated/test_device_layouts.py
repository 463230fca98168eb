"""Raw device memory against ExecuTorch's tables, and views of it that copy nothing."""

from contextlib import ExitStack, closing

import numpy as np
import pytest
from graphs import chain, conv_attrs
from tables import counting, rows

from texeltwin.accelerated.compiler.memory_plan import MemoryPlan
from texeltwin.accelerated.compiler.schedule import Scheduler
from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.lowering.context import Context
from texeltwin.accelerated.lowering.each import copy
from texeltwin.accelerated.lowering.profile import profile_of
from texeltwin.accelerated.runtime.bind import Batch
from texeltwin.accelerated.vulkan.commands import Commands, Queue
from texeltwin.accelerated.vulkan.descriptors import DescriptorSets
from texeltwin.accelerated.vulkan.memory import IMAGE_FORMATS, Buffer, Heap, Image, Use
from texeltwin.reference import Error, Graph, Input, Layout, Options, Placement, prepack_bias

GENERIC = Options(specialized=(), poison=True)


def uploaded(backend, array, place):
    graph = Graph((Input("x", str(array.dtype), array.shape),), (), ("x",), placements={"x": place})
    with closing(backend.compile(graph, GENERIC)) as program:
        np.testing.assert_array_equal(program.run([array])[0], array, strict=True)
        (seen,) = program.observe([array])
    assert seen.layout.storage == place.storage
    return seen.memory


def test_texel_table(vulkan):
    for row in rows("texels"):
        place = Placement("texture_3d", row["packed_dim"], tuple(row["axis_map"]))
        assert uploaded(vulkan, counting(row["sizes"]), place).tolist() == row["texels"]


@pytest.mark.parametrize("dtype", IMAGE_FORMATS)
@pytest.mark.parametrize("storage", ["buffer", "texture_2d", "texture_3d"])
def test_every_dtype_in_every_storage(vulkan, dtype, storage):
    array = (counting((3, 7), "int32") * 37 % 11 - 4).astype(dtype)
    expected = Layout(array.shape, 1, storage).pack(array)
    np.testing.assert_array_equal(uploaded(vulkan, array, Placement(storage, 1)), expected)


def test_prepack_table(vulkan):
    for row in rows("prepack"):
        first, second, *kernel = sizes = row["weight_sizes"]
        method = row["method"]
        attrs = conv_attrs(
            transposed=method == "transposed", groups=first if method == "depthwise" else 1
        )
        x = np.zeros(
            (1, second if method in ("pointwise", "sliding_window") else first, *kernel), "float32"
        )
        bias = counting([second if method == "transposed" else first])
        constants = {"w": counting(sizes), "b": bias}
        graph = chain(
            {"x": x},
            ("convolution", "xwb", attrs),
            constants=constants,
            placements={"y0": Placement("texture_3d", 2)},
        )
        with closing(vulkan.compile(graph, GENERIC)) as program:
            seen = {x.name: x for x in program.prepacked()}
        assert seen["w"].prepacked[0] == method
        assert seen["w"].memory.tolist() == row["texels"]
        np.testing.assert_array_equal(seen["b"].memory, prepack_bias(bias))


class Bench:
    """Moves arrays to and from tensors that the test makes itself."""

    def __init__(self, backend, stack):
        self.device, self.binder, self.stack = backend.device, backend.binder(GENERIC), stack
        memory = MemoryPlan(self.device, self.device.limits, guards=False)
        self.scheduler = Scheduler(Graph((), (), ()), GENERIC, profile_of(self.device), memory)
        self.queue = self.keep(Queue(self.device))

    def keep(self, thing):
        return self.stack.enter_context(closing(thing))

    def transfer(self, tensor, array=None):
        staging = Tensor.contiguous(Buffer(4 * tensor.numel), "float32", tensor.sizes)
        ctx = Context(self.scheduler, "")
        copy(ctx, *((tensor, staging) if array is None else (staging, tensor)))
        batch = Batch(self.binder, ctx.dispatches)
        params = Buffer(batch.params.size)
        self.keep(Heap(self.device, Use.HOST, [params, staging.resource]))
        params.mapped[:] = batch.params
        staging.mapped()[...] = 0 if array is None else array
        commands = Commands(self.queue, [] if array is None else [tensor.resource])
        commands.dispatch(*batch.bind(params, self.keep(DescriptorSets(self.device))))
        commands.run()
        return staging.mapped().copy()

    def filled(self, layout, array):
        resource = (
            Image(layout.storage, "float32", layout.extents)
            if layout.is_texture
            else Buffer(array.nbytes)
        )
        self.keep(Heap(self.device, Use.DEVICE, [resource]))
        self.transfer(Tensor.of(resource, "float32", layout), array)
        return resource

    def read(self, resource, layout, offset=0):
        return self.transfer(Tensor.of(resource, "float32", layout, offset))


@pytest.fixture
def bench(vulkan):
    with ExitStack() as stack:
        yield Bench(vulkan, stack)


@pytest.mark.parametrize("storage", ["buffer", "texture_3d"])
def test_virtual_transpose_clone_and_resize(bench, storage):
    array, layout = counting((2, 5, 3, 6)), Layout((2, 5, 3, 6), 2, storage)
    resource = bench.filled(layout, array)
    turned = layout.transpose(1, 3).transpose(2, 3)
    np.testing.assert_array_equal(bench.read(resource, turned), array.transpose(0, 3, 1, 2))
    np.testing.assert_array_equal(bench.read(resource, layout), array)
    np.testing.assert_array_equal(bench.read(resource, layout.resize((1, 5, 3, 6))), array[:1])
    with pytest.raises(Error, match="does not fit"):
        bench.read(resource, Layout((3, 5, 3, 6), 2, storage))


def test_reconfigured_buffer_at_an_offset(bench):
    array, layout = counting((40,)), Layout((40,), 0, "buffer")
    resource = bench.filled(layout, array)
    view = layout.reconfigure((3, 5), (1, 0))
    np.testing.assert_array_equal(bench.read(resource, view, 7), array[7:22].reshape(5, 3).T)
    with pytest.raises(Error, match="does not fit"):
        bench.read(resource, view, 26)


def test_a_wrapped_image_stays_the_callers(bench):
    array, layout = counting((5, 2, 3)), Layout((5, 2, 3))
    own = bench.filled(layout, array)
    wrapped = Image.wrap(bench.device, own.handle, "texture_3d", "float32", own.extents)
    np.testing.assert_array_equal(bench.read(wrapped, layout), array)
    wrapped.release(bench.device)
    np.testing.assert_array_equal(bench.read(own, layout), array)
