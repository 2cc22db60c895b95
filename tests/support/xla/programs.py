"""What XLA makes of a function, for the devices at hand or for imagined H100s."""

import collections
import contextlib
import functools
import math
import re

import jax
import numpy as np
from jax.experimental import topologies
from jax.experimental.compilation_cache import compilation_cache

from jax_fmha._core import auto_axes

H100 = """
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  l2_cache_size: 52428800 device_memory_size: 84825604096 memory_bandwidth: 3350000000000
}
platform_name: "CUDA" device_description_str: "H100"
runtime_version { major: 13 } dnn_version_info { major: 9 minor: 12 }
"""
COLLECTIVES = "all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter"


@functools.cache
def imagined_h100s():
    return topologies.get_topology_desc("imagined", "cuda", target_config=H100, topology="1x1x4").devices


@contextlib.contextmanager
def without_compilation_cache():
    """For a test that reads XLA's dumps: a program from the cache leaves none."""

    def enable(value):
        jax.config.update("jax_enable_compilation_cache", value)
        compilation_cache.reset_cache()  # JAX reads the option once.

    before = jax.config.jax_enable_compilation_cache
    enable(False)
    try:
        yield
    finally:
        enable(before)


def kernel_calls(text):
    """How often a compiled program calls each handler."""
    return collections.Counter(re.findall(r'custom_call_target="jax_fmha_[a-z]+_(\w+)', text))


def passes(text):
    """The same, without the calls that may each come once before a backward one."""
    calls = kernel_calls(text)
    remedies = max(calls.pop("key_center", 0), calls.pop("shift_gradient", 0))
    assert remedies in (0, calls["backward"])  # The shortest problems need none.
    return calls


def collectives(text):
    return collections.Counter(re.findall(rf" ({'|'.join(COLLECTIVES)})(?:-start)?\(", text))


def copied_operands(text, which=slice(3)):
    """Which of these operands of each handler are anything but an argument of the program, where it lies."""
    made_by = {name: rest for name, *rest in re.findall(r"(%[\w.-]+) = .*?[ )}]([a-z-]+)\((%[\w.-]+)?", text)}
    copied = []
    for operands, target in re.findall(r'custom-call\((.*?)\), custom_call_target="(jax_fmha\w+)', text):
        for name in re.findall(r"%[\w.-]+", operands)[slice(1) if "key_center" in target else which]:
            while made_by[name][0] == "bitcast":
                name = made_by[name][1]
            copied += [name] * (made_by[name][0] != "parameter")
    return copied


def split_every_label(monkeypatch):
    """On one device, calls take the form for four shards of each label."""
    axes = auto_axes.AutoAxes(jax.sharding.AbstractMesh((4,), ("x",)))
    monkeypatch.setattr(auto_axes.AutoAxes, "of", lambda _: axes)
    monkeypatch.setattr(auto_axes.AutoAxes, "shards", lambda *_: 4)


def mesh_of(devices, mode, **sizes):
    kind = jax.sharding.AxisType.Explicit if mode == "explicit" else jax.sharding.AxisType.Auto
    grid = np.reshape(devices[: math.prod(sizes.values())], list(sizes.values()))
    return jax.sharding.Mesh(grid, tuple(sizes), axis_types=(kind,) * len(sizes))
