import json
import os
import subprocess
import sys

import pytest

LIST_CPUS = """
import os
from texeltwin.accelerated.vulkan.device import Device

device = Device("llvmpipe")
print([sorted(os.sched_getaffinity(int(x))) for x in os.listdir("/proc/self/task")])
"""
CPUS = sorted(os.sched_getaffinity(0))


def held_threads(**environment):
    command, environment = [sys.executable, "-c", LIST_CPUS], os.environ | environment
    threads = json.loads(subprocess.check_output(command, env=environment))
    return sorted(x for x in threads if x != CPUS)


@pytest.mark.skipif(not 2 <= len(CPUS) <= 16, reason="lavapipe's pool must match the CPUs")
@pytest.mark.parametrize("no_cache", ["true", "false"])
def test_each_cpu_gets_one_compute_thread_and_other_threads_stay_free(no_cache):
    held = held_threads(LP_NUM_THREADS=str(len(CPUS)), MESA_SHADER_CACHE_DISABLE=no_cache)
    assert held == [[cpu] for cpu in CPUS]


@pytest.mark.parametrize("threads", ["0", "1"])
def test_a_smaller_pool_stays_free(threads):
    assert held_threads(LP_NUM_THREADS=threads) == []
