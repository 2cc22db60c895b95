"""The dropout pattern, which the kernels also compute: Philox4x32-7, with 16 bits for each weight."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fmha._attention.padding import resized
from jax_fmha._core.sharding import varying_alike

# One Philox call serves 8 entries of a square this wide: those that one lane holds of an MMA's accumulator.
SQUARE = 16

_ROUNDS = 7
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_INCREMENTS = (np.uint32(0x9E3779B9), np.uint32(0xBB67AE85))

Words = tuple[Array, ...]


def seeds(rng: Array, batch: tuple[int, ...], heads: int) -> Array:
    """Philox's key for each head: [*batch, heads, 2]."""
    # Under vmap, some other generators' bits depend on the batch.
    words = jax.random.key_data(rng)
    rng = functools.reduce(
        jax.random.fold_in, words[2:], jax.random.wrap_key_data(words[:2], impl="threefry2x32")
    )

    def seed(example: Array, head: Array) -> Array:
        return jax.random.bits(jax.random.fold_in(jax.random.fold_in(rng, example), head), (2,), jnp.uint32)

    indices = (jnp.arange(count, dtype=jnp.uint32) for count in (math.prod(batch), heads))
    return jax.vmap(jax.vmap(seed, (None, 0)), (0, None))(*indices).reshape(*batch, heads, 2)


def _wide_product(multiplier: int, x: Array) -> Words:
    """The high and the low word, from 16-bit halves: JAX has no 64-bit integers by default."""
    high, low = map(np.uint32, divmod(multiplier, 1 << 16))
    x_high, x_low = x >> 16, x & 0xFFFF
    middle = x_high * low + (x_low * low >> 16)
    carry = (x_low * high + (middle & 0xFFFF)) >> 16
    return x_high * high + (middle >> 16) + carry, x * np.uint32(multiplier)


def _philox(counter: Words, key: Words) -> Words:
    def one_round(_: Array, state: tuple[Words, Words]) -> tuple[Words, Words]:
        (a, b, c, d), key = state
        (a_high, a_low), (c_high, c_low) = map(_wide_product, _MULTIPLIERS, (a, c))
        next_key = tuple(word + step for word, step in zip(key, _KEY_INCREMENTS, strict=True))
        return (c_high ^ b ^ key[0], c_low, a_high ^ d ^ key[1], a_low), next_key

    return lax.fori_loop(0, _ROUNDS, one_round, varying_alike((counter, key)))[0]


def random_numbers(seeds: Array, rows: Array, columns: Array) -> Array:
    """16 bits for each cell, [..., rows, columns]. Both ranges of indices start at a multiple of SQUARE."""
    heads = seeds.shape[:-1]
    down, across = (-(-indices.size // SQUARE) for indices in (rows, columns))
    calls = (*heads, down * 8, across * 4)
    counter = (
        lax.broadcasted_iota(jnp.uint32, calls, len(heads) + 1) + columns[0].astype(jnp.uint32) // 4,
        lax.broadcasted_iota(jnp.uint32, calls, len(heads)) + rows[0].astype(jnp.uint32) // 2,
        *[jnp.zeros(calls, jnp.uint32)] * 2,
    )
    words = jnp.stack(_philox(counter, (seeds[..., 0, None, None], seeds[..., 1, None, None])), -1)
    halves = jnp.stack([words & 0xFFFF, words >> 16], -1)
    # Rows are (square I, half a, row i) and columns are (square J, half b, pair j, element e).
    cells = jnp.einsum("...IiJjbae->...IaiJbje", halves.reshape(*heads, down, 8, across, 4, 2, 2, 2))
    return resized(
        resized(cells.reshape(*heads, down * SQUARE, across * SQUARE), -2, rows.size), -1, columns.size
    )
