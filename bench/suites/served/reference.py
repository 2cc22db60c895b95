"""Checks every row of a step's output, a block of one request's queries at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bench.suites.kv_cache import dense_output
from bench.suites.served.cases import Step
from bench.suites.served.pools import Pool
from jax_fmha._measure.arrays import QUICK_COMPILE, relative_error

BLOCK_ROWS = 128


def _blocks(step: Step, causal: bool) -> tuple[np.ndarray, ...]:
    """Each block's request, its rows, and how many keys each row sees. A short block repeats its last row."""
    size, blocks = min(BLOCK_ROWS, max(x.queries for x in step.requests)), []
    for request, (start, (queries, keys)) in enumerate(zip(step.query_starts, step.requests, strict=False)):
        for first in range(0, queries, size):
            own = np.minimum(first + np.arange(size), queries - 1)
            blocks.append((request, start + own, keys - causal * (queries - 1 - own)))
    return tuple(np.array(x, np.int32) for x in zip(*blocks, strict=True))


def _read(stored: Array, scale: Array | None, slots: Array) -> Array:
    rows = stored[slots].astype(jnp.float32)
    return rows if scale is None else rows * scale[:, None]


@functools.partial(jax.jit, compiler_options=QUICK_COMPILE)
def _worst_error(output: Array, query: Array, pool: Pool, slots: Array, blocks: tuple[Array, ...]) -> Array:
    def errors(block: tuple[Array, ...]) -> Array:
        request, rows, ends = block
        key = _read(pool.key, pool.key_scale, slots[request])
        if pool.value is None:
            value = key[..., : output.shape[-1]]
        else:
            value = _read(pool.value, pool.value_scale, slots[request])
        return jax.vmap(relative_error)(output[rows], dense_output(query[rows], key, value, ends))

    return jax.lax.map(errors, blocks).max()


def worst_error(
    step: Step, outputs: list[Array], query: Array, pool: Pool, slots: np.ndarray, causal: bool
) -> float:
    """That of the worst token, so that a long prefill cannot hide a wrong decode. The numbers of an 8-bit
    pool count as exact."""
    heads = step.query_heads, step.value_dim or step.head_dim
    output = jnp.concatenate([x.reshape(-1, *heads) for x in outputs]).reshape(len(query), *heads)
    return float(_worst_error(output, query, pool, slots, _blocks(step, causal)))
