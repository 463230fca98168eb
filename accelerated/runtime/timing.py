"""Times each shader by the device's own clock."""

from collections.abc import Iterable, Sequence
from contextlib import closing

from texeltwin.accelerated.runtime.observe import Runnable
from texeltwin.accelerated.vulkan.api import NULL, check, create, ffi, vk
from texeltwin.accelerated.vulkan.commands import Commands, Queue
from texeltwin.accelerated.vulkan.memory import Resource
from texeltwin.reference.errors import UnsupportedError
from texeltwin.reference.protocol import Timing


def time_stages(
    queue: Queue, stages: Sequence[Runnable], fresh: Iterable[Resource]
) -> list[Timing]:
    """A barrier follows every dispatch here, so that each time is that of one shader alone."""
    device = queue.device
    if not device.timestamp_bits:
        raise UnsupportedError(f"{device.adapter.name} has no timestamps")
    dispatches = [
        (stage, *pair) for stage, ready in stages for pair in zip(stage.dispatches, ready)
    ]
    count = len(dispatches) + 1
    ticks = ffi.new("uint64_t[]", count)
    pool = create(
        "QueryPool", device.handle, queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=count
    )
    try:
        with closing(Commands(queue, fresh)) as commands:
            vk.vkCmdResetQueryPool(commands.handle, pool, 0, count)
            for i in range(count):
                if i:
                    commands.dispatch(dispatches[i - 1][2])
                    commands.barrier()
                vk.vkCmdWriteTimestamp(
                    commands.handle, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, pool, i
                )
            # Some drivers compile a shader when it first runs.
            commands.run()
            commands.run()
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        result = vk.vkGetQueryPoolResults(device.handle, pool, 0, count, 8 * count, ticks, 8, flags)
        check(result, "vkGetQueryPoolResults")
    finally:
        vk.vkDestroyQueryPool(device.handle, pool, NULL)
    seconds = device.properties.timestampPeriod * 1e-9
    times = [(tick - ticks[0]) % 2**device.timestamp_bits * seconds for tick in ticks]
    return [
        Timing(dispatch.label, stage.name, start, end - start)
        for (stage, dispatch, _), start, end in zip(dispatches, times, times[1:])
    ]
