"""`jax.nn.dot_product_attention` under an override, against itself without one."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from jax_fmha._core.backends import BackendOptions
from jax_fmha._core.explanation import describe
from jax_fmha._override.frameworks import jax_nn
from tests.override.support import (
    assert_left,
    assert_like,
    assert_taken,
    kernels_in,
    mask_with_empty_rows,
    with_gradients,
)
from tests.support.arrays import normal
from tests.support.xla.programs import mesh_of

NAME = "jax.nn.dot_product_attention"
B, T, S, N, K, H = 2, 9, 6, 4, 2, 8
LOWEST = np.finfo(np.float32).min


def operands(dtype=np.float32, keys=S):
    shapes = (B, T, N, H), (B, keys, K, H), (B, keys, K, H)
    return [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def attend(**options):
    return functools.partial(jax.nn.dot_product_attention, return_residual=True, **options)


def left_padding(fill):
    return np.where(np.arange(S) < np.array([2, 0])[:, None], fill, 0).astype(np.float32)[:, None, None]


OPTIONS = {
    "causal": {"is_causal": True, "scale": 0.3},
    "mask": {"mask": mask_with_empty_rows(B, N, T, S)},
    "lengths": {"query_seq_lengths": np.int32([4, 7]), "key_value_seq_lengths": np.int32([0, 5])},
    "query_lengths": {"query_seq_lengths": np.int32([0, 7])},
    "window": {"local_window_size": (1, 2)},
    "lowest_bias": {"bias": left_padding(LOWEST), "is_causal": True},
    "infinite_bias": {
        "bias": left_padding(-np.inf),
        "mask": mask_with_empty_rows(T, S),
        "local_window_size": (2, 0),
        "key_value_seq_lengths": np.int32([5, 3]),
    },
    "bias_alone": {"bias": np.where(mask_with_empty_rows(T, S), 0, LOWEST).astype(np.float32)},
}


@pytest.mark.slow_except("mask", "lowest_bias")
@pytest.mark.parametrize("name", OPTIONS)
def test_output_lse_and_gradients_stay_even_in_rows_with_no_key(name, strict_promotion):
    assert_taken(attend(**OPTIONS[name]), *operands(), by=NAME)


@pytest.mark.slow
def test_kernels_give_the_lse_by_which_rows_with_no_key_are_found(standin, monkeypatch):
    mask, bias = mask_with_empty_rows(T, S), left_padding(LOWEST)
    run = jax.jit(attend(mask=mask, bias=bias, is_causal=True))
    with jax.default_matmul_precision("highest"):
        with standin.as_gpu() as calls, monkeypatch.context() as patch, jax_fmha.override():
            patch.setattr(BackendOptions, "uses_kernels", lambda *_: True)
            got = jax.block_until_ready(run(*operands()))
        assert calls
        assert_like(got, run(*operands()))


@pytest.mark.slow
def test_bias_and_traced_scale_get_their_gradients():
    def function(query, key, value, bias, scale):
        return attend(bias=bias, scale=scale, mask=mask_with_empty_rows(T, S))(query, key, value)

    assert_taken(function, *operands(), normal(N, T, S), np.float32(0.4), by=NAME)


@pytest.mark.slow
def test_bias_that_equals_the_score_of_a_hidden_key_ties_with_it(float32_matmuls):
    function = attend(bias=left_padding(0.7 * float(LOWEST)), is_causal=True)
    assert_taken(function, *operands(), by=NAME, jit=jax.jit)


def test_bfloat16_keeps_its_dtypes_without_a_batch_dim():
    unbatched = [x[0] for x in operands(jnp.bfloat16)]
    assert_taken(attend(**OPTIONS["window"]), *unbatched, by=NAME, tolerance=2**-6, jit=jax.jit)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["explicit", "manual"])
def test_sharded_results_keep_their_values_and_shardings(mode):
    mesh = mesh_of(jax.devices("cpu"), "explicit", data=2, heads=2)
    rows, bias = jax.P("data", None, "heads"), jax.P("data")

    def function(query, key, value, bias):
        plain = jax.nn.dot_product_attention(query, key, value, mask=mask_with_empty_rows(T, S))
        return plain + jax.nn.dot_product_attention(query, key, value, bias, is_causal=True)

    with jax.set_mesh(mesh):
        arguments = jax.device_put((*operands(), left_padding(LOWEST)), (rows, rows, rows, bias))
        sharded = jax.shard_map(function, out_specs=rows) if mode == "manual" else function
        assert_taken(sharded, *arguments, by=NAME, jit=jax.jit)


@pytest.mark.parametrize("implementation", [None, "xla", "cudnn"])
def test_any_implementation_lowers_to_our_kernels(implementation):
    with jax_fmha.override():
        run = with_gradients(attend(implementation=implementation))
        assert kernels_in(run, *operands(jnp.bfloat16)) == {"forward", "backward"}


CUDNN = {
    "bfloat16": (jnp.bfloat16, {}),
    "causal": (jnp.bfloat16, {"is_causal": True}),
    "lengths": (jnp.bfloat16, {"key_value_seq_lengths": np.int32([0, 5])}),
    "float16": (jnp.float16, {"bias": normal(1, N, T, S, dtype=np.float16), "scale": 0.5}),
    "window": (jnp.float16, {"is_causal": True, "local_window_size": (2, 0)}),
}


@pytest.mark.slow_except("causal")
@pytest.mark.parametrize("name", CUDNN)
def test_call_for_cudnn_has_its_mask_as_the_finite_bias_that_jax_makes_of_it(name):
    (dtype, options), mask = CUDNN[name], mask_with_empty_rows(B, 1, T, S)
    added = np.where(mask, 0, -(2.0**41 if dtype == jnp.bfloat16 else 2.0**15)) + options.get("bias", 0)
    formula = functools.partial(jax_fmha.attention, **options | {"bias": added.astype(np.float32)})
    run = functools.partial(jax.nn.dot_product_attention, mask=mask, implementation="cudnn", **options)
    with jax_fmha.override():
        got = jax.jit(run)(*operands(dtype))
    assert_like(got, jax.jit(formula)(*operands(dtype)), 2**-6)


LEFT_PADDED = np.arange(256) >= np.array([[0], [40]])
EMPTIED_BY = {
    "mask": {"mask": LEFT_PADDED[:, None, None, :] & LEFT_PADDED[:, None, :, None]},
    "causal": {"mask": np.broadcast_to(LEFT_PADDED[:, None, None, :], (2, 1, 256, 256)), "is_causal": True},
    "lengths": {"key_value_seq_lengths": np.int32([256, 0])},
    "window": {"key_value_seq_lengths": np.int32([256, 9]), "is_causal": True, "local_window_size": (3, 0)},
}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", EMPTIED_BY)
def test_rows_with_no_key_are_those_of_cudnn_itself(name, dtype):
    query, key, value = normal(3, 2, 256, 2, 64, dtype=dtype)
    run = jax.jit(functools.partial(jax.nn.dot_product_attention, implementation="cudnn", **EMPTIED_BY[name]))
    with jax_fmha.override() as fused:
        got = run(query, key, value + 1)  # So that a mean is not near zero.
    assert fused.report().taken
    assert_like(got, run(query, key, value + 1), 2**-6)


@pytest.mark.parametrize(
    ("gpu", "implementation", "is_taken"),
    [
        ("sm_90", "cudnn", True),
        ("sm_100", "cudnn", False),
        ("sm_120", "cudnn", False),
        ("sm_100", None, True),
    ],
)
def test_cudnn_keeps_its_calls_on_blackwell(gpu, implementation, is_taken, monkeypatch):
    monkeypatch.setattr(jax_nn, "describe", lambda _: describe(gpu))
    cudnn = types.SimpleNamespace(calls=0)

    def fake_cudnn(query, *_, **__):
        cudnn.calls += 1
        return query

    monkeypatch.setitem(jax.nn.dot_product_attention.__globals__, "cudnn_dot_product_attention", fake_cudnn)
    with jax_fmha.override() as fused:
        jax.eval_shape(
            functools.partial(jax.nn.dot_product_attention, implementation=implementation), *operands()
        )
    assert (len(fused.report().taken), cudnn.calls) == (is_taken, not is_taken)
    assert ["Blackwell" in call.reason for call in fused.report().left] == [True] * (not is_taken)


@pytest.mark.parametrize(
    ("options", "dtype", "because"),
    [
        ({}, np.float64, "float64"),
        ({}, np.int32, "but got int32"),
        ({"local_window_size": (3, -1)}, np.float32, "local_window_size"),
        ({"scale": np.ones(S, np.float32)}, np.float32, "scale"),
    ],
)
def test_call_that_we_cannot_take_runs_as_before(options, dtype, because):
    with jax.enable_x64(dtype == np.float64):
        assert_left(attend(**options), *operands(dtype), because=because)


def test_debug_infs_finds_none_that_the_original_lacks():
    with jax.debug_infs(True):
        assert_left(attend(**OPTIONS["mask"]), *operands(), because="debug_infs")


@pytest.mark.parametrize(
    "options",
    [{"query_seq_lengths": np.int8([1, 2])}, {"implementation": "cuda"}, {"softcap": 1.0}],
    ids=lambda options: next(iter(options)),
)
def test_call_that_only_we_could_take_fails_as_before(options):
    with pytest.raises((TypeError, ValueError)) as before:
        attend(**options)(*operands())
    with jax_fmha.override() as fused, pytest.raises(before.type) as after:
        attend(**options)(*operands())
    assert str(after.value) == str(before.value)
    assert fused.report() == jax_fmha.OverrideReport((), ())


def test_call_in_which_every_row_sees_a_key_is_attention_and_nothing_else():
    def primitives(function):
        program = jax.jit(functools.partial(function, is_causal=True, local_window_size=3))
        text = program.trace(*operands(keys=T)).lower(lowering_platforms=("cuda",)).as_text()
        return text.count("stablehlo.")

    with jax_fmha.override():
        assert primitives(jax.nn.dot_product_attention) == primitives(jax_fmha.attention)


@pytest.mark.parametrize("reproducible", [False, True])
def test_reproducible_reaches_the_kernels(reproducible):
    with jax_fmha.override(reproducible=reproducible):
        assert f"reproducible={reproducible}" in str(
            jax.make_jaxpr(jax.nn.dot_product_attention)(*operands())
        )
