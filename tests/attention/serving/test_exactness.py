"""What holds bit for bit: widening, clamping, and an example's independence of its batch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.support import marks
from tests.support.attention.mixes import FP8, INT8, Mix
from tests.support.backends import chosen_implementation

pytestmark = pytest.mark.usefixtures("strict_promotion")

implementation = pytest.fixture(
    chosen_implementation,
    name="implementation",
    params=["xla", "standin", *marks.on_gpu("cuda:sm90", "cuda:warp")],
)


def jitted(function, implementation, **options):
    return jax.jit(
        functools.partial(function, implementation=implementation, return_residual=True, **options)
    )


def bits(results):
    return [np.asarray(x).tobytes() for x in results]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("stored", [FP8, INT8])
@pytest.mark.slow_except(f"{FP8}-bfloat16")
def test_every_code_widens_exactly(stored, dtype, implementation):
    """Each example has one key. Its residual is then its score, and its output is its value."""
    codes = np.arange(256, dtype=np.uint8).view(jnp.dtype(stored))
    wide, attend = codes.astype(np.float32), jitted(jax_fmha.paged_attention, implementation, scale=1)
    order = (np.arange(16)[:, None] * 17 + np.arange(256)) % 256  # Each code is in each byte of 16.
    values = codes[order].reshape(16, 1, 4, 64)
    output, _ = attend(
        np.zeros(values.shape, jnp.dtype(dtype)), np.zeros_like(values), values, np.arange(16)[:, None], 1
    )
    np.testing.assert_array_equal(np.asarray(output, np.float32).reshape(16, 256), wide[order])

    picks = np.eye(16, dtype=np.float32)[np.arange(256) % 16].reshape(16, 1, 16, 16)
    keys = np.where(picks, codes.reshape(16, 1, 16, 1), np.zeros((), codes.dtype))
    _, residual = attend(picks.astype(jnp.dtype(dtype)), keys, np.zeros_like(keys), np.arange(16)[:, None], 1)
    # The kernels take the scores to base 2 and back.
    np.testing.assert_allclose(residual.ravel(), wide, rtol=4 * np.finfo(np.float32).eps)


def test_starts_and_lengths_are_clamped(implementation):
    rng, attend = np.random.default_rng(0), jitted(jax_fmha.paged_attention, implementation)
    query, pool = (rng.standard_normal(x).astype(jnp.bfloat16) for x in ((20, 4, 16), (9, 8, 2, 16)))
    operands = query, pool, pool, rng.integers(0, 9, (4, 3))
    lengths = np.int32([2**31 - 1, 2, -(2**31), 25])  # The second has more queries than keys.
    for starts, clamped in [
        ([-(2**31), 3, 9, 12, 2**31 - 1], [0, 3, 9, 12, 20]),
        ([4, 2, 15, -1, 17], [4, 4, 15, 15, 17]),
        ([99, 0, 1, 2, 3], [20] * 5),
    ]:
        output, residual = found = attend(*operands, lengths, query_starts=np.int32(starts))
        assert bits(found) == bits(attend(*operands, lengths.clip(0, 24), query_starts=np.int32(clamped)))
        sees_keys = np.zeros(20, bool)
        for start, end, length in zip(clamped, clamped[1:], lengths.clip(0, 24), strict=False):
            sees_keys[max(start, end - length) : end] = True
        np.testing.assert_array_equal(np.asarray(output).any((1, 2)), sees_keys)
        np.testing.assert_array_equal(np.isneginf(residual).all(1), ~sees_keys)


EXAMPLES = (1, 2500), (70, 700), (3, 40), (1, 1100), (0, 9), (1, 1)
DECODES = tuple((min(queries, 3), keys) for queries, keys in EXAMPLES)
DRAFTS = (17, 60), (17, 700), (3, 40), (1, 100), (0, 9), (1, 1)
BATCHES = {
    "flat": Mix(EXAMPLES, 16, (4, 1), 32, reproducible=True, sinks=True),
    "8bit": Mix(EXAMPLES, 3, (3, 1), 64, reproducible=True, stored=(FP8, FP8), scales="heads", window=900),
    "latent": Mix(EXAMPLES, 64, (16, 1), 64, reproducible=True, latent=True, value_dim=32),
    "padded": Mix(DECODES, 16, (4, 1), 32, reproducible=True, form="padded"),
    "contiguous": Mix(DECODES, 16, (4, 1), 32, reproducible=True, form="contiguous"),
    # Alone, the first has a table of one block.
    "drafts": Mix(DRAFTS, 4, (1, 1), 64, reproducible=True, form="padded", stored=(FP8, FP8)),
}


def in_a_batch_of(chosen, mix, implementation):
    """Each chosen example's bits. The arrays are as small as these examples allow, but a padded query keeps
    its length, which chooses the kernel."""
    (function, (query, key, value, *paging), options), step = mix.call(), mix.step
    counts, lengths = step.counts[chosen], step.lengths[chosen]
    arrays = {name: options.pop(name) for name in list(options) if isinstance(options[name], np.ndarray)}
    for name in arrays.keys() & {"query_seq_lengths", "key_value_seq_lengths", "query_offset"}:
        arrays[name] = arrays[name][chosen]
    if mix.form == "flat":
        arrays["query_starts"] = starts = np.cumsum([len(chosen) // 2, *counts])
        query = np.concatenate([query[: starts[0]], *(query[step.rows[b]] for b in chosen)])
        rows = list(map(slice, starts, starts[1:]))
    else:
        query, rows = query[chosen], [np.s_[i, :count] for i, count in enumerate(counts)]
    if paging:
        cache = key, value, paging[0][chosen, : -(-lengths.max() // mix.page_size)], lengths
    else:
        cache = key[chosen, : lengths.max()], value[chosen, : lengths.max()]
    results = jitted(function, implementation, **options)(query, *cache, **arrays)
    return {b: bits(np.asarray(x)[own] for x in results) for b, own in zip(chosen, rows, strict=True)}


@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.slow_except("xla-flat")
@pytest.mark.exhaustive_for("8bit", "latent", "padded", "standin-contiguous", "xla-drafts")
def test_an_examples_bits_do_not_depend_on_its_batch(name, implementation):
    together = in_a_batch_of([0, 1, 2, 3, 4, 5], BATCHES[name], implementation)
    for chosen in ([0], [2, 1], [3, 5, 2, 3, 3, 0, 4, 3, 3]):
        apart = in_a_batch_of(chosen, BATCHES[name], implementation)
        assert not [b for b in apart if apart[b] != together[b]], chosen
