"""Each recipe of docs/examples/recipes.md gives what its dense definition does.

tests/bench/test_functions.py checks that the module tested here holds the page's functions. The recipes for
decoding are taken from the page itself.
"""

import ast
import decimal
import functools
import itertools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from bench.suites.attention import recipes
from tests.support.attention.dense import dense_attention
from tests.support.pages import Page
from tests.support.paths import ROOT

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


@pytest.fixture(scope="module")
def shown():
    """The page's functions, without running its examples."""
    blocks = Page(ROOT / "docs/examples/recipes.md").blocks
    module, names = ast.parse("".join(x.text for x in blocks if x.language == "python")), {}
    module.body = [x for x in module.body if isinstance(x, ast.Import | ast.ImportFrom | ast.FunctionDef)]
    exec(compile(module, "recipes.md", "exec"), names)
    return SimpleNamespace(**names)


PAGE_SIZE, CACHED = 16, 160
PAGE_TABLE = np.random.default_rng(6).permutation(BATCH * CACHED // PAGE_SIZE).reshape(BATCH, -1)
CACHE = [x[:, :CACHED] for x in INPUTS[1:3]]
PARENTS, COMMITTED = [-1, 0, 0, 1, 1, 2, 5, -1, 7], np.array([3, 124])
NODES = len(PARENTS)


def in_pages(cache, lengths):
    """With NaN past the lengths."""
    cache = np.where((np.arange(CACHED) < lengths[:, None])[..., None, None], cache, np.nan)
    return cache.reshape(-1, PAGE_SIZE, HEADS, HEAD_DIM)[np.argsort(PAGE_TABLE, axis=None)]


def over_cache(query, mask):
    """The definition, for a mask of [B, T, S]."""
    cotangents = np.zeros_like(query), np.zeros(query.shape[:-1], np.float32)
    return functools.partial(dense_attention, query, *CACHE, *cotangents, mask=mask[:, None])


def path_to(node):
    return [] if node < 0 else [*path_to(PARENTS[node]), node]


@pytest.mark.parametrize("flat", [False, True], ids=["batched", "flat"])
@pytest.mark.slow_except("xla-batched")
def test_node_of_a_draft_tree_sees_the_cache_and_its_own_path(flat, implementation, shown):
    query, mask = INPUTS[0][:, :NODES], np.zeros((BATCH, NODES, CACHED), bool)
    for b, node in np.ndindex(BATCH, NODES):
        mask[b, node, [*range(COMMITTED[b]), *(COMMITTED[b] + path_to(node))]] = True
    counts = np.array([4 if flat else NODES, NODES])
    real, lengths = np.arange(NODES) < counts[:, None], COMMITTED + counts

    @jax.jit
    def verify(query, pools, committed):
        options = {"mask_mod": shown.draft_tree(PARENTS, committed), "implementation": implementation}
        options |= {"query_starts": np.cumsum([0, *counts])} if flat else {}
        return jax_fmha.paged_attention(query, *pools, PAGE_TABLE, lengths, **options)

    output = verify(query[real] if flat else query, [in_pages(x, lengths) for x in CACHE], COMMITTED)
    assert_accurate(
        {"output": output.reshape(-1, HEADS, HEAD_DIM)},
        lambda dtype: {"output": over_cache(query, mask)(dtype=dtype)["output"][real]},
    )


def test_kept_path_follows_the_committed_keys(shown):
    key, paths = CACHE[0], [path_to(6), path_to(8)]
    drafted = np.stack([own[first : first + NODES] for own, first in zip(key, COMMITTED, strict=True)])
    padded = np.array([np.pad(path, (0, 4 - len(path))) for path in paths])
    pages = jax.jit(shown.keep_path)(in_pages(key, COMMITTED + NODES), drafted, padded, PAGE_TABLE, COMMITTED)
    kept = np.asarray(pages)[PAGE_TABLE].reshape(key.shape)
    for b, (first, path) in enumerate(zip(COMMITTED, paths, strict=True)):
        np.testing.assert_array_equal(kept[b, : first + len(path)], key[b, [*range(first), *(first + path)]])


def test_query_sees_only_its_top_keys(implementation, shown):
    lengths, queries, k = np.array([22, 150]), 5, 20  # The first queries have fewer than k keys.
    query, positions = INPUTS[0][:, :queries], lengths[:, None] + np.arange(-queries, 0)
    causal = np.arange(CACHED) <= positions[..., None]
    relevance = np.where(causal, draw(7, BATCH, queries, CACHED), -np.inf)
    attend = jax.jit(functools.partial(shown.attend_to_chosen, implementation=implementation))
    pools, chosen = [in_pages(x, lengths) for x in CACHE], jax.lax.top_k(relevance, k)[1]
    output = attend(query, *pools, PAGE_TABLE, chosen, np.minimum(positions + 1, k))
    mask = causal & (relevance >= np.sort(relevance)[..., -k, None])
    assert_accurate({"output": output}, over_cache(query, mask))
