"""Tokamax: the fastest of its default and a few tilings of its Mosaic GPU kernels for Hopper."""

import functools
import logging
from typing import Any

import tokamax

# Only the default can be had without these.
from tokamax._src.ops.attention import pallas_mosaic_gpu as mosaic
from tokamax._src.ops.attention import pallas_mosaic_gpu_vjp as mosaic_vjp

from bench.harness.race import Pass, attempt
from bench.suites.attention.cases import Case
from bench.suites.attention.programs import Fastest, JaxProgram, require_16_bits, require_only

# It warns, at length, of each shape that it was not tuned for.
logging.getLogger("absl").setLevel(logging.ERROR)


def _forward(queries: int, keys: int, stages: int, persistent: bool = False) -> Any:
    return mosaic.ConfigSM90(block_q=queries, block_kv=keys, num_stages=stages, persistent=persistent)


def _backward(dkv_queries: int, dq_keys: int, stages: int, warpgroups: int = 2) -> Any:
    """Each of its two kernels keeps 64 rows a warpgroup in place, and streams blocks of the given size."""
    blocks = {"block_q_dkv": dkv_queries, "block_kv_dkv": 64, "block_q_dq": 64, "block_kv_dq": dq_keys}
    config = mosaic_vjp.Config(**blocks, num_stages=stages, compute_wgs=warpgroups)
    return mosaic_vjp.PallasMosaicGpuFlashAttentionVjp(config=config)


def _tilings(case: Case, pass_: Pass) -> list[Any]:
    if case.head_dim > 128:
        forward = [_forward(64, 64, 2, persistent=True)]
        backward = [_backward(64, 64, 2, warpgroups=1)]
    elif case.head_dim > 64:
        forward = [_forward(64, 128, 3), _forward(64, 128, 2, persistent=True)]
        backward = [_backward(64, 64, 3), _backward(64, 128, 2)]
    elif case.bias:
        forward = [_forward(64, 128, 2), _forward(64, 128, 3, persistent=True)]
        backward = [_backward(64, 64, 3), _backward(128, 128, 2)]
    else:
        forward = [_forward(128, 128, 3), _forward(128, 128, 3, persistent=True)]
        backward = [_backward(64, 64, 3), _backward(128, 128, 3)]
    if pass_ is Pass.FORWARD:
        return [mosaic.PallasMosaicGpuFlashAttention(config) for config in forward]
    config = forward[0] if case.head_dim <= 64 else None  # Wider heads train with the default forward kernel.
    return [mosaic.PallasMosaicGpuFlashAttention(config, vjp=vjp) for vjp in backward]


def fastest_tiling(case: Case, pass_: Pass) -> Fastest:
    require_16_bits(case)
    require_only(case, "window", "softcap", "bias")

    def program(implementation: list[Any] | None) -> JaxProgram:
        attend = functools.partial(
            tokamax.dot_product_attention,
            is_causal=case.causal,
            local_window_size=case.local_window_size,
            logits_soft_cap=case.softcap,
            implementation=implementation,
        )
        return JaxProgram(attend, case, pass_)

    return Fastest([attempt(program, x) for x in (None, *([op] for op in _tilings(case, pass_)))])
