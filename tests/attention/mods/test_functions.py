"""`score_mod` and `mask_mod` give what plain JAX does, gradients included, on every back end."""

import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from jax_fmha._attention.mods import ordered_take
from tests.support.accuracy import check, violations
from tests.support.attention import combinations, paging
from tests.support.attention.case import Case
from tests.support.backends import UnderJax

pytestmark = pytest.mark.usefixtures("strict_promotion")

small = functools.partial(Case, head_dim=16, heads=(4, 2))


def random_cases():
    """Each has random functions, and a few of the other options."""
    rng = random.Random(8)
    for seed in range(12):
        features = {name for name in combinations.FEATURES if rng.random() < 0.2}
        dtype = ("bfloat16", "float16", "float32")[seed % 3]
        yield combinations.with_features(rng, features, False, head_dim=16, dtype=dtype, mods=seed)


@pytest.mark.parametrize("case", list(random_cases()), ids=str)
@pytest.mark.exhaustive_for("standin and float16", "standin and float32")
@pytest.mark.slow
@pytest.mark.standin_atoms_for("mods=0", "mods=7", "mods=9")
def test_random_functions(case, backend):
    assert not check(case, backend)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [dataclasses.replace(x, mods=100 + i) for i, x in enumerate(combinations.drawn(8, 24))], ids=str
)
def test_random_functions_at_a_models_head_dims(case):
    assert not check(case, UnderJax("cuda"))


@pytest.mark.parametrize(
    "case",
    [
        small(300, 270, mods="undefined-where-hidden", offset=5, batch=(1,)),
        small(70, 90, mods="soft-mask", bias="bnt", softcap=2.5),
        small(3, 600, mods="every-index", lengths="k", offset="each", batch=(2, 2)),
        small(80, 70, mods="many-reads"),
        small(80, 70, mods="every-index", reproducible=True),
        small(70, 70, mods="every-index", head_dim=300, heads=(2, 1), batch=(1,)),
    ],
    ids=str,
)
# Both mods in training, and tables in decoding.
@pytest.mark.slow_except("mods=undefined-where-hidden", "standin and 3x600x16")
def test_hard_cases(case, backend):
    assert not check(case, backend)


def test_over_pages(backend):
    case, backend = backend.fit(small(5, 320, mods="every-index", lengths="k", is_causal=True))
    operands, options = paging.paged(case, inputs := case.inputs(), 16)
    results = backend.forward(case, jax_fmha.paged_attention, *operands, **options)
    assert not violations(case, inputs, results, **paging.as_contiguous(case))


@pytest.mark.parametrize(
    "mask_mod",
    [
        pytest.param(lambda b, h, p, j: (p // 512 == j // 512) & (j >= 512), id="settled-by-ranges"),
        pytest.param(lambda b, h, p, j: jnp.minimum(p, j).astype(jnp.float32) > 511.5, id="cell-by-cell"),
    ],
)
@pytest.mark.slow_except("settled-by-ranges")
def test_empty_blocks_are_skipped_in_both_passes(mask_mod, implementation):
    """A block that is visited would bring in its NaN, as zero times NaN."""
    x = np.random.default_rng(0).standard_normal((1024, 1, 16)).astype(np.float16)

    @jax.jit
    def both_passes(x):
        attend = functools.partial(jax_fmha.attention, mask_mod=mask_mod, implementation=implementation)
        output, pull_back = jax.vjp(attend, x, x, x)
        return jnp.stack([output, *pull_back(x)])[:, 512:]

    clean = np.asarray(both_passes(x))
    x[:512] = np.nan
    np.testing.assert_allclose(both_passes(x), clean, atol=1e-2, equal_nan=False)


def _table_gradient(score_mod, table, x, attend):
    return jax.jit(
        jax.grad(lambda w: jnp.sin(attend(x, functools.partial(score_mod, w)).astype(jnp.float32)).sum())
    )(table)


def _dense_causal(x, score_mod):
    """Hidden cells are not evaluated at all."""
    x, (p, j) = x[:, 0].astype(jnp.float32), np.tril_indices(len(x))
    scores = jax.vmap(score_mod, (0, None, None, 0, 0))((x[p] * x[j]).sum(-1) / 4, 0, 0, p, j)
    weights = jax.nn.softmax(jnp.full((len(x), len(x)), -jnp.inf).at[p, j].set(scores))
    return jnp.matmul(weights, x, precision="highest")


def _distance(p, j):
    return (p - j).astype(jnp.float32)


AWKWARD_SLOPES = {
    "score-chooses-the-read": lambda w, s, b, h, p, j: (
        s + w[jnp.clip(jnp.floor(4 * s) + 16, 0, 31).astype(int), 0]
    ),
    "branch-not-taken": lambda w, s, b, h, p, j: jax.lax.cond(
        p > j, lambda: s + w[1, h] * jnp.log(_distance(p, j)), lambda: s
    ),
    "wide-read-undefined-where-hidden": lambda w, s, b, h, p, j: (
        s + w[p % 32] @ w[j % 32] / (8 * _distance(p, j) + 8)
    ),
    "one-infinite-slope": lambda w, s, b, h, p, j: s + jnp.sqrt(w[j % 32, 0]) + w[(j + 1) % 32, 0],
    "product-of-three": lambda w, s, b, h, p, j: (
        s + w[j % 32, :3][::-1].prod() + sum(w[k, k] * s for k in range(9)) / 9
    ),
}


@pytest.mark.parametrize("name", AWKWARD_SLOPES)
@pytest.mark.slow
def test_awkward_slopes(name, implementation):
    rng = np.random.default_rng(0)
    x, table = (
        jnp.asarray(rng.standard_normal((70, 1, 16)) / 2, jnp.bfloat16),
        rng.random((32, 32), np.float32),
    )
    table[0, 0] = 0

    def attend(x, score_mod):
        return jax_fmha.attention(x, x, x, is_causal=True, score_mod=score_mod, implementation=implementation)

    got, want = (
        np.asarray(_table_gradient(AWKWARD_SLOPES[name], table, x, f)) for f in (attend, _dense_causal)
    )
    finite = np.isfinite(want)
    assert np.array_equal(np.isfinite(got), finite)
    assert np.linalg.norm(got[finite] - want[finite]) < 0.02 * np.linalg.norm(want[finite])


def test_terms_of_the_score_cancel_exactly(implementation):
    """The scale is no power of two, so that a score is rounded."""
    x = jnp.asarray(np.random.default_rng(0).standard_normal((70, 1, 24)) / 2, jnp.float16)

    def attend(score_mod):
        return jax_fmha.attention(x, x, x, score_mod=score_mod, implementation=implementation)

    got = attend(lambda s, *_: jnp.where(s + abs(s) > 0, jnp.sqrt(s + abs(s)), -9.0))
    scores = np.einsum("tnh,snh->ts", *[np.asarray(x, np.float64)] * 2) * 24**-0.5
    weights = np.exp(np.where(scores > 0, np.sqrt(2 * abs(scores)), -9))
    np.testing.assert_allclose(
        got[:, 0], weights / weights.sum(1, keepdims=True) @ np.float64(x[:, 0]), atol=2e-3
    )


def test_a_reproducible_gradient_scatters_to_each_value_once():
    offsets, terms = jnp.array([3, 1, 3, 0, 3, 1]), jnp.array([1.0, 2, 4, 8, 16, 32])
    found, sums = np.asarray(jax.jit(ordered_take._sums_in_order, static_argnums=0)(4, offsets, terms))
    assert [(i, x) for i, x in zip(found, sums, strict=True) if i < 4] == [(0, 8), (1, 34), (3, 21)]


def test_float64_array_is_refused():
    with jax.enable_x64(), pytest.raises(TypeError, match=r"reads float64\[8\]; cast it"):
        times, x = jnp.arange(8.0), jnp.ones((8, 1, 8), jnp.float32)
        jax_fmha.attention(x, x, x, mask_mod=lambda b, h, p, j: times[p] - times[j] < 2)


X = jax.ShapeDtypeStruct((2, 8192, 16, 128), jnp.bfloat16)


def test_new_values_in_an_array_compile_nothing():
    def sources(table, temperature):
        def score_mod(score, b, h, p, j):
            return score * temperature + table[h]

        explanation = jax_fmha.explain(X, X, X, score_mod=score_mod, device="sm_90")
        return [kernel.source for kernel in explanation.forward + explanation.backward]

    assert sources(jnp.ones(16), jnp.float32(2)) == sources(jnp.arange(16.0), jnp.float32(3))

    x, compiled = jnp.ones((8, 2, 8)), []
    tables = [jnp.ones(2), jnp.zeros(2)]
    jax_fmha.attention(x, x, x, score_mod=lambda s, b, h, p, j: s * tables[0][h])
    jax.monitoring.register_event_duration_secs_listener(
        listener := lambda event, *_, **__: compiled.append(event)
    )
    jax_fmha.attention(x, x, x, score_mod=lambda s, b, h, p, j: s * tables[1][h])
    jax.monitoring.unregister_event_duration_listener(listener)
    assert compiled and not [event for event in compiled if "backend_compile" in event]


def test_kernels_get_only_the_gradients_that_are_used():
    def lowered(argnums):
        def loss(x, first, second):
            score_mod = lambda s, b, h, p, j: s + first[h] * second[j]  # noqa: E731
            return jax_fmha.attention(x, x, x, score_mod=score_mod).sum().astype(jnp.float32)

        tables = (jax.ShapeDtypeStruct((n,), jnp.float32) for n in (16, 8192))
        traced = jax.jit(jax.grad(loss, argnums)).trace(X, *tables)
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    assert [lowered(argnums).count("add_gradient") for argnums in (0, 1, (1, 2))] == [0, 1, 2]
    assert "8192x8192" not in lowered((0, 1, 2))


def test_flax_layer_decodes_at_the_masks_position():
    query, key = jnp.ones((1, 1, 1, 4)), jnp.arange(24.0).reshape(1, 6, 1, 4)
    attention_fn = jax_fmha.flax.make_attention_fn(mask_mod=lambda b, h, p, j: j == p - 1)
    output = attention_fn(query, key, key, mask=(jnp.arange(6) <= 3).reshape(1, 1, 1, 6))
    np.testing.assert_allclose(output[0, 0], key[0, 2], rtol=1e-3)


def sorts(score, b, h, p, j):
    return jnp.sort(jnp.stack([score, -score]))[0]


@jax.custom_vjp
def opaque(x):
    return x


opaque.defvjp(lambda x: (x, None), lambda _, g: (g,))


def nested(depth):
    """It has 2^depth operations."""
    inner = nested(depth - 1) if depth else jnp.negative
    return jax.jit(lambda x: inner(inner(x)))


def chained(score, *_):
    return functools.reduce(lambda x, _: -x, range(600), jnp.stack([score, score]))[0]


LINE = rf"test_functions.py:{sorts.__code__.co_firstlineno + 1}\b"
NINE = [np.ones(2, np.float32) * i for i in range(9)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score_mod": sorts}, rf"score_mod uses `sort`, at .*{LINE}"),
        ({"score_mod": jax.jit(sorts)}, rf"score_mod uses `sort`, at .*{LINE}"),
        (
            {"mask_mod": lambda b, h, p, j: jax.lax.while_loop(lambda x: x < j, lambda x: x + 1, p) > 3},
            "mask_mod uses `while`, at .*test_functions.py",
        ),
        ({"score_mod": lambda s, *_: opaque(s)}, "uses `custom_vjp_call`, at .*test_functions.py"),
        ({"score_mod": lambda s, *_: (jax.debug.print("{}", s), s)[1]}, "uses `debug_"),
        (
            {"score_mod": lambda s, *_: s.astype(jnp.float8_e5m2).astype(s.dtype)},
            "uses the dtype float8_e5m2",
        ),
        (
            {"score_mod": lambda s, *_: jnp.stack([s, s])},
            r"score_mod must return one number, but got float32\[2\]",
        ),
        (
            {"score_mod": lambda s, b, h, p, j: s + NINE[0][h]},
            "score_mod's arguments are traced: index JAX arrays",
        ),
        ({"mask_mod": lambda b, h, p, j: 0 <= p - j < 5}, "mask_mod's arguments are traced"),
        ({"score_mod": lambda *_: None}, "score_mod must return one number, but got NoneType"),
        ({"mask_mod": lambda b, h, p, j: p - j}, r"mask_mod must return one bool, but got int32\[\]"),
        ({"mask_mod": np.ones((8, 8), bool)}, "mask_mod must be a function or None, but got ndarray"),
        ({"mask_mod": lambda s, b, h, p, j: True}, r"mask_mod must take the arguments \(b, h, p, j\)"),
        (
            {"score_mod": lambda s, b, h, p, j: sum(jnp.asarray(x)[h] for x in NINE)},
            "can close over 8 arrays",
        ),
        ({"mask_mod": lambda b, h, p, j: (jnp.arange(10**6) == j).any()}, "can take 2000 scalar operations"),
        ({"score_mod": lambda s, *_: jnp.full(2**31 - 1, s).max()}, "score_mod can take 2000 scalar"),
        ({"score_mod": lambda s, *_: nested(40)(s)}, "score_mod can take 2000 scalar operations"),
        ({"score_mod": chained}, "chains more operations on arrays"),
    ],
    ids=lambda x: x[:30] if isinstance(x, str) else "",
)
def test_bad_function_is_refused_when_traced(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(functools.partial(jax_fmha.attention, **options), X, X, X)
