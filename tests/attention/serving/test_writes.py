"""`write_pages` stores each row where `paged_attention` looks for it, and nowhere else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.support.attention.mixes import FP8, INT8
from tests.support.attention.paging import FAR

pytestmark = pytest.mark.usefixtures("strict_promotion")


def by_a_loop(pool, examples, table, lengths):
    pool, size = pool.copy(), pool.shape[1]
    for rows, pages, length in zip(examples, table, lengths.tolist(), strict=True):
        for position, row in enumerate(rows, max(length, 0) - len(rows)):
            if 0 <= position < len(pages) * size and 0 <= pages[position // size] < len(pool):
                pool[pages[position // size], position % size] = row
    return pool


def drawn(rng, size, dtype="float32"):
    """A pool, and a table and lengths for 6 examples, some of which are wild."""
    table = rng.permutation(40)[:30].reshape(6, 5).astype(np.int32)
    table = np.where(rng.random(table.shape) < 0.2, rng.choice([*FAR, 40], table.shape), table)
    lengths = np.where(rng.random(6) < 0.2, rng.choice(FAR, 6), rng.integers(0, 5 * size + 4, 6))
    return rng.standard_normal((40, size, 2, 3)).astype(jnp.dtype(dtype)), table, lengths


@pytest.mark.parametrize(("size", "dtype"), [(1, "float32"), (3, "bfloat16"), (16, FP8)])
def test_flat_rows(size, dtype):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        (pool, table, lengths), new = drawn(rng, size, dtype), rng.standard_normal((20, 2, 3), np.float32)
        starts = np.sort(rng.integers(0, 21, 7))
        starts = np.where(rng.random(7) < 0.15 * (seed % 2), rng.choice([*FAR, 9], 7), starts)
        examples = np.split(new, np.maximum.accumulate(starts.clip(0, 20)))[1:-1]
        found = jax_fmha.write_pages(pool, new, table, lengths, query_starts=starts)
        np.testing.assert_array_equal(found, by_a_loop(pool, examples, table, lengths))


@pytest.mark.parametrize("has_counts", [False, True])
def test_padded_rows(has_counts):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        (pool, table, lengths), new = drawn(rng, 3), rng.standard_normal((6, 4, 2, 3), np.float32)
        counts = rng.choice([*FAR, *range(5)], 6) if has_counts else np.full(6, 4)
        found = jax_fmha.write_pages(
            pool,
            *(x.reshape(2, 3, *x.shape[1:]) for x in (new, table, lengths)),
            query_seq_lengths=counts.reshape(2, 3) if has_counts else None,
        )
        examples = [rows[:count] for rows, count in zip(new, counts.clip(0), strict=True)]
        np.testing.assert_array_equal(found, by_a_loop(pool, examples, table, lengths))


def stored(numbers, dtype, scale):
    """In two heads."""
    new = np.broadcast_to(numbers, (1, 2, len(numbers)))
    write = jax.jit(jax_fmha.write_pages)
    return np.asarray(
        write(np.zeros((1, *new.shape), dtype), new, np.int32([0]), 1, scale=scale)[0, 0], np.float32
    )


def test_fp8_rounds_to_nearest_and_saturates():
    codes = np.arange(127, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float32)
    ties = (codes[1:] + codes[:-1]) / 2
    numbers = [*codes, *np.nextafter(ties, 0), *ties, *np.nextafter(ties, 1000), 465, 1e30, np.inf, np.nan]
    even = np.where(np.arange(126) % 2, codes[1:], codes[:-1])
    expected = [*codes, *codes[:-1], *even, *codes[1:], 448, 448, 448, np.nan]
    found = stored(np.float32(numbers) * 4, jnp.float8_e4m3fn, np.float32([4, -4]))
    np.testing.assert_array_equal(found, [expected, np.negative(expected)])


def test_int8_rounds_to_nearest_and_saturates():
    numbers = np.float32([0.5, 1.5, 2.5, -2.6, 127.4, 127.6, -128.6, 1e30, np.inf, -np.inf, np.nan])
    expected = [0, 2, 2, -3, 127, 127, -128, 127, 127, -128, 0]
    np.testing.assert_array_equal(stored(numbers / 2, np.int8, 0.5), [expected] * 2)


@pytest.mark.parametrize("dtype", [FP8, INT8])
def test_8_bit_rows_are_stored_as_they_are(dtype):
    codes = np.arange(127, dtype=np.uint8).view(jnp.dtype(dtype))
    np.testing.assert_array_equal(stored(codes, codes.dtype, None)[0], codes.astype(np.float32))


def test_a_query_finds_its_own_row(implementation):
    rng, starts, lengths = np.random.default_rng(0), np.int32([1, 6, 6, 7, 16]), np.int32([5, 9, 12, 11])
    new = rng.integers(-9, 9, (18, 2, 16)).astype(jnp.bfloat16)
    layout = {"page_table": rng.permutation(16).reshape(4, 4), "lengths": lengths, "query_starts": starts}
    pool = jax_fmha.write_pages(np.full((16, 3, 2, 16), np.nan, jnp.float8_e4m3fn), new, scale=0.25, **layout)
    found = jax_fmha.paged_attention(
        new,
        pool,
        pool,
        value_scale=0.25,
        local_window_size=0,
        scale=0,
        implementation=implementation,
        **layout,
    )
    np.testing.assert_array_equal(found[1:16], new[1:16])


def test_vmap_grad_export_and_empty_batches():
    rng = np.random.default_rng(0)
    (pool, table, lengths), new = drawn(rng, 3), rng.standard_normal((9, 2, 3), np.float32)
    starts = np.int32([0, 1, 1, 4, 5, 6, 8])

    def write(pool, new, table=table, lengths=lengths, starts=starts):
        return jax_fmha.write_pages(pool, new, table, lengths, query_starts=starts)

    expected = write(pool, new)
    np.testing.assert_array_equal(
        jax.vmap(write)(np.stack([pool, -pool]), np.stack([new, -new]))[1], -expected
    )
    kept, written = jax.grad(lambda *xs: write(*xs).sum(), (0, 1))(pool, new)
    assert written.any() and kept.sum() + written.sum() == pool.size
    operands = pool, new, table, lengths, starts
    shapes = jax.export.symbolic_args_specs(operands, ("p, ...", "t, ...", "b, m", "b", "b + 1"))
    np.testing.assert_array_equal(jax.export.export(jax.jit(write))(*shapes).call(*operands), expected)
    np.testing.assert_array_equal(write(pool, new[:0]), pool)
    np.testing.assert_array_equal(write(pool, new, table[:, :0]), pool)
    np.testing.assert_array_equal(write(pool, new, table[:0], lengths[:0], starts[:1]), pool)
