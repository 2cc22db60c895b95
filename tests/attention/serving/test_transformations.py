"""Flat, 8-bit and latent calls under JAX's transformations, and their arguments."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.support.attention import functions
from tests.support.attention.dense import dense_attention
from tests.support.attention.mixes import FP8, INT8, Mix, mix_violations

pytestmark = pytest.mark.usefixtures("strict_promotion")

small = functools.partial(Mix, ((1, 40), (0, 5), (9, 30)), 8, spare_rows=(1, 2), shares_pages=False)
MIXES = {
    "flat": small(window=12, sinks=True, bias=True, segments=True, mods="every-index"),
    "8bit": small(stored=(FP8, INT8), scales="heads", softcap=2.5),
    "latent": small(heads=(3, 1), latent=True, value_dim=8, scales="scalar", dtype="float16"),
    "contiguous": small(form="contiguous", stored=(INT8, FP8)),
}


def bound(mix, implementation, **changes):
    function, operands, options = mix.call()
    options = functions.closed(options) | {"implementation": implementation} | changes
    return functools.partial(function, **options), operands


@pytest.mark.parametrize("name", MIXES)
@pytest.mark.slow_except("xla-8bit")
@pytest.mark.exhaustive_for("standin-flat", "standin-latent", "standin-contiguous")
def test_the_querys_gradient(name, implementation):
    mix = MIXES[name]
    attend, (query, *rest) = bound(mix, implementation)

    @jax.jit
    def both(query, d_output):
        output, pull_back = jax.vjp(lambda x: attend(x, *rest), query)
        return {"output": output, "d_query": pull_back(d_output)[0]}

    assert not mix_violations(mix, both(query, mix.step.d_output))


@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.slow
def test_derivatives_by_the_pools_and_the_scales(latent):
    mix = small(dtype="float64", latent=latent, value_dim=8, scales="heads", window=12, shares_pages=True)
    step, rng = mix.step, np.random.default_rng(0)
    primals = *step.pools[: 2 - latent], *(x.astype(np.float64) for x in step.scales)
    tangents = tuple(rng.standard_normal(x.shape) for x in primals)

    def reference(shift):
        *pools, key_scale, value_scale = (x + shift * dx for x, dx in zip(primals, tangents, strict=True))
        keys, values = (
            step.gathered(pools[0]) * key_scale[:, None],
            step.gathered(pools[-1]) * value_scale[:, None],
        )
        output = np.zeros(step.d_output.shape)
        for b, rows in enumerate(step.rows):
            _, (query, _, _, *rest), options = step.example(b)
            cache = keys[b, : step.lengths[b]], values[b, : step.lengths[b], :, :8]
            output[rows] = dense_attention(query, *cache, *rest, dtype=np.float64, **options)["output"]
        return output

    function, (query, *poisoned, table, lengths) = bound(mix, "xla")

    def attend(*moving):
        *pools, key_scale, value_scale = moving
        return function(
            query, *pools, *[None] * latent, table, lengths, key_scale=key_scale, value_scale=value_scale
        )

    expected, start = (reference(1e-6) - reference(-1e-6)) / 2e-6, (*poisoned[: 2 - latent], *primals[-2:])
    with jax.enable_x64():
        tangent = jax.jit(lambda *xs: jax.jvp(attend, *xs)[1])(start, tangents)
        gradients = jax.jit(lambda *xs: jax.vjp(attend, *xs)[1](step.d_output))(*start)
    np.testing.assert_allclose(tangent, expected, atol=1e-7)
    moved = sum(np.vdot(x, dx) for x, dx in zip(gradients, tangents, strict=True))
    np.testing.assert_allclose(moved, np.nansum(expected * step.d_output), atol=1e-6)


@pytest.mark.slow
def test_an_8_bit_pool_gets_no_gradient():
    attend, (query, key, *rest) = bound(MIXES["8bit"], "xla")
    gradient = jax.jit(jax.grad(lambda x: attend(query, x, *rest).sum()))(key)
    assert gradient.dtype == key.dtype and not np.asarray(gradient).any()


@pytest.mark.slow_except("xla")
def test_vmap_over_steps_and_over_layers(implementation):
    mix = MIXES["8bit"]
    attend, (query, key, value, table, lengths) = bound(mix, implementation)

    def second(x):
        return np.stack([np.zeros_like(x), x])

    steps = jax.vmap(lambda lengths, starts: attend(query, key, value, table, lengths, query_starts=starts))
    empty, output = jax.jit(steps)(second(lengths), second(mix.step.starts))
    assert not empty.any() and not mix_violations(mix, {"output": output})
    layers = jax.vmap(lambda *xs: attend(*xs[:3], table, lengths, key_scale=xs[3]))
    output = jax.jit(layers)(*map(second, (query, key, value, mix.step.scales[0])))[1]
    assert not mix_violations(mix, {"output": output})


@pytest.mark.parametrize("name", ["8bit", "latent"])
@pytest.mark.slow_except("8bit")
def test_export_with_symbolic_tokens_batch_pool_and_table(name):
    mix = MIXES[name]
    attend, operands = bound(mix, None)
    operands, axes = (*operands, mix.step.starts), ("t, ...", "p, ...", "p, ...", "b, m", "b", "b + 1")
    axes = tuple(None if x is None else spec for x, spec in zip(operands, axes, strict=True))
    exported = jax.export.export(
        jax.jit(lambda *xs: attend(*xs[:-1], query_starts=xs[-1])),
        platforms=["cpu", "cuda"],
        disabled_checks=jax_fmha.DISABLED_EXPORT_CHECKS,
    )(*jax.export.symbolic_args_specs(operands, axes))
    assert not mix_violations(mix, {"output": exported.call(*operands)})


@pytest.mark.slow_except("xla")
def test_an_8_bit_cache_with_its_heads_first(implementation):
    mix = dataclasses.replace(MIXES["contiguous"], scales="heads")
    attend, operands = bound(mix, implementation, layout="BNTH")
    query, *cache, d_output = (x.swapaxes(1, 2) for x in (*operands, mix.step.d_output))
    results = {"output": attend(query, *cache)}
    if implementation == "xla":
        results["d_query"] = jax.jit(lambda x: jax.vjp(lambda x: attend(x, *cache), x)[1](d_output)[0])(query)
    assert not mix_violations(mix, {name: x.swapaxes(1, 2) for name, x in results.items()})


_, (QUERY, KEYS, VALUES, TABLE, LENGTHS), _ = MIXES["8bit"].call()
STARTS = MIXES["8bit"].step.starts
LAYOUT = {"page_table": TABLE, "lengths": LENGTHS, "query_starts": STARTS}


def test_no_tokens_no_examples_and_no_pages(cpu_implementation):
    attend = functools.partial(
        jax_fmha.paged_attention, sinks=np.ones(4), return_residual=True, implementation=cpu_implementation
    )
    assert attend(QUERY[:0], KEYS, VALUES, **LAYOUT)[0].shape == (0, 4, 16)
    output, residual = attend(QUERY, KEYS, VALUES, TABLE[:0], LENGTHS[:0], query_starts=STARTS[:1])
    assert output.shape == QUERY.shape and not output.any() and np.isneginf(residual).all()
    output, residual = attend(QUERY, KEYS, VALUES, TABLE[:, :0], LENGTHS, query_starts=STARTS)
    assert not output.any()
    np.testing.assert_array_equal(residual[:, 0], np.where(MIXES["8bit"].step.owned, 1, -np.inf))


def test_plain_jax_needs_no_memory_for_the_pool_or_the_table():
    shapes = (
        ((256, 8, 64), "bfloat16"),
        *[((50_000, 16, 2, 64), FP8)] * 2,
        ((64, 4096), "int32"),
        ((64,), "int32"),
    )
    attend = jax.jit(functools.partial(jax_fmha.paged_attention, key_scale=0.5, implementation="xla"))
    lowered = attend.lower(*(jax.ShapeDtypeStruct(*x) for x in shapes), query_starts=np.arange(65))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 16 * 2**20


def test_explain_takes_every_argument():
    query, pool = (
        jax.ShapeDtypeStruct((13, 16, 576), "bfloat16"),
        jax.ShapeDtypeStruct((9, 64, 1, 576), "bfloat16"),
    )
    latent = jax_fmha.explain(query, pool, None, value_dim=512, device="sm_90", **LAYOUT)
    assert latent.family == "sm90" and latent.forward and not latent.backward
    scale = jax.ShapeDtypeStruct((2,), "float32")
    contiguous = jax_fmha.explain(QUERY, KEYS[0], VALUES[0], key_scale=scale, value_scale=2, device="sm_80")
    assert contiguous.family == "warp" and contiguous.forward and not contiguous.backward


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": QUERY.astype(np.float32)}, "key_pages of float8_e4m3fn needs a float16 or bfloat16 query"),
        (
            {"key_pages": KEYS.astype(jnp.float8_e5m2)},
            "or in 8 bits float8_e4m3fn or int8, but got float8_e5m2",
        ),
        ({"query": QUERY[None]}, r"with query_starts, query must have shape \[tokens, heads, head_dim\]"),
        ({"query_starts": STARTS[None]}, r"query_starts must have shape \[B \+ 1\]"),
        ({"query_starts": STARTS[:-1]}, "page_table must broadcast"),
        ({"query_starts": STARTS.astype(np.float32)}, "query_starts must be an array of integers"),
        ({"query_seq_lengths": LENGTHS}, "leave query_seq_lengths out"),
        ({"dropout_rate": 0.1}, "a flat batch takes no dropout"),
        ({"key_scale": np.ones(4)}, r"key_scale must be a scalar or have shape \[K\], \(2,\)"),
        ({"value_scale": "1"}, "value_scale must be an array of numbers"),
        ({"value_pages": None}, "either value_pages, or value_dim .* but got neither"),
        ({"value_dim": 8}, "either value_pages, or value_dim .* but got both"),
        ({"value_pages": None, "value_dim": 17}, "value_dim must be from 1 to key_pages's head dim, 16"),
        ({"value_pages": None, "value_dim": 8.0}, "value_dim must be an int"),
        ({"mask": np.ones((3, 1, 13, 48), bool)}, r"mask must broadcast to .*\(4, 13, 48\)"),
        ({"segment_ids": np.ones(13, int)}, "segment_ids must be a pair"),
        ({"segment_ids": (np.ones((3, 13), int), np.ones((3, 48), int))}, r"must broadcast to \[tokens\]"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax_fmha.paged_attention(
            **{"query": QUERY, "key_pages": KEYS, "value_pages": VALUES} | LAYOUT | changes
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pages": KEYS[0]}, r"pages must have shape \[pages, page_size, heads, head_dim\]"),
        ({"new": QUERY}, r"new must have the pool's heads and head dim, \(2, 16\)"),
        ({"new": QUERY[None, :, :2]}, r"with query_starts, new must have shape \[tokens"),
        ({"new": VALUES[0]}, "new must have the pool's dtype, float8_e4m3fn, and no scale, but got int8"),
        ({"new": KEYS[0], "scale": 2}, "but got float8_e4m3fn and a scale"),
        ({"scale": np.ones(16)}, "scale must be a scalar or have shape"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_arguments_of_a_write_are_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax_fmha.write_pages(**{"pages": KEYS, "new": QUERY[:, :2]} | LAYOUT | changes)


def test_the_ring_and_a_fused_qkv_take_no_8_bit_cache():
    with pytest.raises(TypeError, match=r"ring_attention takes no 8-bit .* but got a key of float8_e4m3fn"):
        jax_fmha.ring_attention(QUERY, KEYS[0], VALUES[0], axis_name="x")
    with pytest.raises(TypeError, match=r"qkv_attention takes no 8-bit .* but got value_scale"):
        jax_fmha.qkv_attention(QUERY, key_heads=1, value_scale=2.0)
