"""Each recipe of docs/guide/recipes.md gives what its dense definition does.

tests/bench/test_functions.py checks that the module tested here holds the page's functions.
"""

import decimal
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from bench.suites.attention import recipes
from tests.support.attention.dense import dense_attention

BATCH, HEIGHT, WIDTH, HEADS, HEAD_DIM = 2, 13, 21, 2, 16
LENGTH = HEIGHT * WIDTH


def published_bucket(ahead, count, max_distance, bidirectional):
    """T5's formula, with logarithms so precise that a distance on an edge is known to be on it."""
    first = 0
    if bidirectional:
        count //= 2
        first = count if ahead > 0 else 0
    distance, exact = abs(ahead) if bidirectional else max(-ahead, 0), count // 2
    if distance < exact:
        return first + distance
    steps = (decimal.Decimal(distance) / exact).ln() / (decimal.Decimal(max_distance) / exact).ln()
    return first + min(exact + int(round(steps * (count - exact), 20)), count - 1)


@pytest.mark.parametrize("bidirectional", [True, False])
@pytest.mark.parametrize(("count", "max_distance"), [(32, 128), (64, 256), (32, 20), (14, 81), (4, 9)])
def test_t5_buckets_are_the_published_ones_at_every_distance(count, max_distance, bidirectional):
    buckets = recipes.t5_buckets(count, max_distance, bidirectional)
    ahead, reach = np.arange(-2 * max_distance, 2 * max_distance + 1), len(buckets) // 2
    expected = [published_bucket(int(x), count, max_distance, bidirectional) for x in ahead]
    assert buckets[np.clip(ahead, -reach, reach) + reach].tolist() == expected


def draw(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


INPUTS = [draw(seed, BATCH, LENGTH, HEADS, HEAD_DIM).astype(np.float16) for seed in range(4)]
NAMES = "output", "d_query", "d_key", "d_value", "d_table"
dense = functools.partial(dense_attention, *INPUTS, np.zeros((BATCH, LENGTH, HEADS), np.float32))


def assert_accurate(results, definition):
    """The accuracy rule: twice the error of the plain formula in float16, and one rounding."""
    exact, plain = (definition(dtype=np.dtype(dtype)) for dtype in (np.float64, np.float16))
    for name, result in results.items():
        rounding = np.finfo(np.float16).eps / 2 * abs(exact[name]).max()
        allowed = 2 * abs(plain[name] - exact[name]).max() + rounding
        np.testing.assert_allclose(result, exact[name], rtol=0, atol=allowed, err_msg=name)


def both_passes(options_for, implementation, *tables):
    def attend(query, key, value, *tables):
        return jax_fmha.attention(query, key, value, **options_for(*tables), implementation=implementation)

    @jax.jit
    def results(d_output, *operands):
        output, pull_back = jax.vjp(attend, *operands)
        return output, *pull_back(d_output)

    return dict(zip(NAMES, results(INPUTS[3], *INPUTS[:3], *tables), strict=False))


@pytest.mark.parametrize("bidirectional", [True, False], ids=["encoder", "decoder"])
@pytest.mark.slow_except("xla-decoder")
def test_t5_bias(bidirectional, implementation):
    table, is_causal = draw(4, 32, HEADS), not bidirectional
    by_distance = np.array([published_bucket(x, 32, 128, bidirectional) for x in range(-LENGTH, LENGTH)])
    buckets = by_distance[LENGTH + np.arange(LENGTH) - np.arange(LENGTH)[:, None]]

    def definition(dtype):
        found = dense(bias=table.T[:, buckets], is_causal=is_causal, dtype=dtype)
        return found | {"d_table": np.array([found["d_bias"][:, buckets == i].sum(1) for i in range(32)])}

    def options_for(table):
        return {"score_mod": recipes.t5_bias(table, bidirectional=bidirectional), "is_causal": is_causal}

    results = both_passes(options_for, implementation, table)
    assert tuple(results) == NAMES
    assert_accurate(results, definition)


def test_t5_trains_without_an_array_of_all_cells():
    def loss(table, x):
        return jax_fmha.attention(x, x, x, score_mod=recipes.t5_bias(table)).astype(jnp.float32).sum()

    types = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((32, 16), (2, 8192, 16, 128)))
    text = jax.jit(jax.grad(loss)).trace(*types).lower(lowering_platforms=("cuda",)).as_text()
    assert "add_gradient" in text
    assert "8192x8192" not in text


def prefix_lm():
    lengths, mask = [5, 200], np.tile(np.tri(LENGTH, dtype=bool), (BATCH, 1, 1, 1))
    for own, length in zip(mask, lengths, strict=True):
        own[..., :length] = True
    return {"mask_mod": recipes.prefix_lm(lengths)}, mask


def neighbourhood(size=5):
    mask = np.zeros((HEIGHT, WIDTH, HEIGHT, WIDTH), bool)
    for y, x in itertools.product(range(HEIGHT), range(WIDTH)):
        top, left = min(max(y - size // 2, 0), HEIGHT - size), min(max(x - size // 2, 0), WIDTH - size)
        mask[y, x, top : top + size, left : left + size] = True
    return {"mask_mod": recipes.neighbourhood(HEIGHT, WIDTH, size)}, mask.reshape(LENGTH, LENGTH)


def block_sparse(block_size):
    blocks = -(-LENGTH // block_size)
    layout = np.eye(blocks, dtype=bool) | (draw(5, blocks, blocks) > 0.3)
    mask = layout.repeat(block_size, 0).repeat(block_size, 1)[:LENGTH, :LENGTH]
    return {"mask_mod": recipes.block_sparse(layout, block_size)}, mask


def chunked(size=100):
    mask = np.zeros((LENGTH, LENGTH), bool)
    for start in range(0, LENGTH, size):
        mask[start : start + size, start : start + size] = True
    return {"mask_mod": recipes.chunked(size), "is_causal": True}, np.tril(mask)


MASKS = {
    "prefix-LM": prefix_lm,
    "neighbourhood": neighbourhood,
    "blocks-of-128": functools.partial(block_sparse, 128),
    "blocks-of-24": functools.partial(block_sparse, 24),
    "chunked": chunked,
}


@pytest.mark.parametrize("name", MASKS)
def test_mask_keeps_the_cells_of_its_definition(name):
    options, mask = MASKS[name]()
    b, h, p, j = np.indices((BATCH, 1, LENGTH, LENGTH), np.int32)
    with jax.enable_x64():  # Where a Python int is wider than a position.
        kept = jax.jit(options["mask_mod"])(b, h, p, j) & ((j <= p) | ("is_causal" not in options))
    np.testing.assert_array_equal(kept, np.broadcast_to(mask, b.shape))


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.slow_except("xla-prefix-LM")
def test_masked_attention(name, implementation):
    options, mask = MASKS[name]()
    assert_accurate(both_passes(lambda: options, implementation), functools.partial(dense, mask=mask))
