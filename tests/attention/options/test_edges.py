"""Masks and biases of the kinds that have broken other attention kernels, on every back end."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.support.accuracy import check, violations
from tests.support.attention.case import Case
from tests.support.attention.dense import dense_attention
from tests.support.backends import OnStandIn, UnderJax, both_passes

pytestmark = pytest.mark.usefixtures("strict_promotion")

DTYPES = ("float32", "bfloat16", "float16")
FAMILIES = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda:warp")]
small = functools.partial(Case, head_dim=8)


class WithNeutralOptions(OnStandIn):
    """Gives a case the options that it lacks, at values that do nothing, so that all share a few kernels."""

    def fit(self, case):
        return case, self

    def run(self, case, inputs, **options):
        given = case.options() | options
        neutral = {
            "bias": np.zeros((), jnp.dtype(case.dtype)),
            "mask": np.ones((), bool),
            "query_seq_lengths": np.array(case.queries),
            "key_value_seq_lengths": np.array(case.keys),
            "segment_ids": (np.zeros(case.queries, np.int32), np.zeros(case.keys, np.int32)),
        }
        results = super().run(
            case, inputs, **(neutral | given | {"query_offset": np.array(given["query_offset"])})
        )
        return {name: x for name, x in results.items() if name != "d_bias" or "bias" in given}


@pytest.fixture(params=["xla", "standin", *FAMILIES])
def backend(request):
    if request.param == "standin":
        return WithNeutralOptions(request.getfixturevalue("standin"), "warp")
    return UnderJax(request.param)


def checked(case, backend, inputs=None, **options):
    """The results, once they have met the rule."""
    inputs = inputs or case.inputs()
    results = backend.run(case, inputs, **options)
    assert not violations(case, inputs, results, **options)
    return {name: x.astype(np.float64) for name, x in results.items()}


@pytest.mark.parametrize("name", ["mask", "bias"])
@pytest.mark.slow_except("mask")
def test_rows_with_no_keys(name, backend):
    mask = np.outer(np.arange(8) < 4, np.arange(8) < 4)
    hiding = {"mask": mask, "bias": np.where(mask, 0, -np.inf).astype(np.float32)}[name]
    case = small(8, 8, dtype="float32", heads=(1, 1), batch=(1,), residual_gradient=True)
    results = checked(case, backend, **{name: hiding})
    assert not results["output"][0, 4:].any() and not results["d_query"][0, 4:].any()
    assert (results.pop("residual")[0, 4:] == -np.inf).all()
    assert all(np.isfinite(x).all() for x in results.values())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.slow_except("float32")
def test_bias_rows_of_the_lowest_number(dtype, backend):
    """float32 absorbs the scores into such a row, so the reference is the dense formula in float32."""
    case = small(40, 150, dtype=dtype, bias="ts")
    inputs, bias = case.inputs(), case.options()["bias"]
    lowest = jnp.finfo(dtype).min
    bias[3], bias[5, 20:], bias[7, :140], bias[9] = lowest, lowest, lowest, max(-1e9, float(lowest))
    want = dense_attention(*inputs, bias=bias, dtype=np.float32)
    # Beside float16's lowest number, float32 keeps scores in steps of 2^-7.
    tolerance = {"float32": 1e-5, "bfloat16": 1e-2, "float16": 1e-2}[dtype]
    for name, got in backend.run(case, inputs, bias=bias).items():
        scale = 1 if name == "residual" else np.abs(want[name]).max()
        np.testing.assert_allclose(
            got.astype(np.float32), want[name], rtol=1e-6, atol=tolerance * scale, err_msg=name
        )


def test_garbage_past_the_key_lengths(backend):
    case, lengths = small(1, 128, batch=(4,)), np.array([32, 64, 96, 48])
    padding, results = np.arange(128) >= lengths[:, None], []
    for garbage in (0, np.nan):
        inputs = case.inputs()
        inputs[1][padding] = inputs[2][padding] = garbage
        results.append(checked(case, backend, inputs, key_value_seq_lengths=lengths))
    np.testing.assert_equal(*results)


def test_padding_gets_zero_gradients(backend):
    case = small(150, 270, batch=(4,), residual_gradient=True, is_causal=True)
    rows, columns = np.array([0, 70, 150, 2**40]), np.array([100, 0, 129, -1])
    results = checked(case, backend, query_seq_lengths=rows, key_value_seq_lengths=columns)
    for name, lengths in (("output", rows), ("d_query", rows), ("d_key", columns), ("d_value", columns)):
        assert not results[name][np.arange(results[name].shape[1]) >= lengths[:, None]].any(), name


def test_causal_documents_in_a_row_are_as_if_apart(backend):
    case, cut = small(200, 200, is_causal=True), 77
    inputs = case.inputs()
    packed = checked(case, backend, inputs, segment_ids=(np.arange(200) >= cut).astype(np.int32))
    second = dense_attention(*(x[:, cut:] for x in inputs), is_causal=True, dtype=np.float64)
    for name, want in second.items():
        assert np.linalg.norm(packed[name][:, cut:] - want) < 1e-2 * np.linalg.norm(want), name


@pytest.mark.parametrize(
    ("queries", "keys", "offset", "seen"),
    [(1, 5, 0, [1]), (1, 5, 4, [5]), (5, 2, 0, [1, 2, 2, 2, 2]), (5, 2, -3, [0, 0, 0, 1, 2])],
)
def test_alignment_of_causal(queries, keys, offset, seen, backend):
    case = small(queries, keys, dtype="float32", is_causal=True, offset=offset)
    inputs = case.inputs()
    inputs[0][0] = 0  # The first example's residuals then count the keys seen.
    np.testing.assert_allclose(np.exp(checked(case, backend, inputs)["residual"][0, :, 0]), seen, rtol=1e-5)


def test_offsets_beyond_the_range_are_clamped(backend):
    case = small(20, 30, dtype="float32", is_causal=True, batch=(2,))
    offsets = np.array([2**31 - 1, -(2**31)], np.int32)
    output = checked(case, backend, query_offset=offsets, local_window_size=2**40)["output"]
    assert output[0].all() and not output[1].any()


@pytest.mark.parametrize(
    "case",
    [
        small(32, 32, batch=(4,), mask="bs"),
        small(50, 43, heads=(8, 8), bias="bnts"),
        small(50, 77, heads=(8, 2), bias="nts"),
        small(239, 1, dtype="float32", bias="bt", lengths="q", residual_gradient=True),
    ],
    ids=str,
)
@pytest.mark.slow_except("50x77x8")
def test_broadcasting(case, backend):
    assert not check(case, backend)


@pytest.mark.parametrize("implementation", ["xla", *FAMILIES])
def test_sinks_of_rows_that_see_nothing(implementation):
    case = small(6, 9, dtype="float32", batch=(), residual_gradient=True)
    inputs, sinks = case.inputs(), np.array([0.5, -np.inf], np.float32)
    inputs[3][4:] = inputs[4][4:] = np.nan
    lengths = {"query_seq_lengths": 4, "key_value_seq_lengths": 0}
    results = checked(case, UnderJax(implementation), inputs, sinks=sinks, **lengths)
    np.testing.assert_array_equal(results["residual"], [sinks] * 4 + [[-np.inf] * 2] * 2)
    np.testing.assert_allclose(results["d_sinks"], [inputs[4][:4, 0].sum(), 0], rtol=1e-6)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 8, 9), (2, 0, 9), (2, 8, 0)])
def test_empty_arrays_with_options(batch, queries, keys):
    case = small(queries, keys, dtype="float32", batch=(batch,), bias="bnts", sinks=True, alibi=True)
    case = dataclasses.replace(case, dropout=0.5, residual_gradient=True)
    inputs, lengths = case.inputs(), np.full(batch, 5)
    results = both_passes(case, inputs, {"query_seq_lengths": lengths}, None)
    assert not violations(case, inputs, results, query_seq_lengths=lengths)


@pytest.mark.parametrize("implementation", ["xla", *FAMILIES])
def test_gradient_of_the_slopes(implementation):
    case = small(70, 600, dtype="float32", heads=(4, 2), alibi=True, offset="each", lengths="k")
    results = checked(dataclasses.replace(case, gradients=("alibi_slopes",)), UnderJax(implementation))
    assert results["d_alibi_slopes"].all()


@pytest.mark.parametrize("implementation", FAMILIES)
def test_reproducible_gradients_at_batch_60(implementation):
    case = Case(384, 384, batch=(60,), bias="nts", segments="packed", sinks=True, dropout=0.1)
    case = dataclasses.replace(case, reproducible=True)
    inputs, compiled = case.inputs(), []

    def compile_once(function):
        compiled[:] = compiled or [jax.jit(function)]
        return compiled[0]

    first, *repeats = (both_passes(case, inputs, {}, implementation, jit=compile_once) for _ in range(8))
    for again in repeats:
        assert [name for name in first if first[name].tobytes() != again[name].tobytes()] == []


@pytest.mark.parametrize("implementation", FAMILIES)
@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65536)])
def test_more_heads_or_examples_than_a_grid_dim(batch, heads, implementation):
    case = small(4, 5, heads=(heads, heads), batch=(batch,), bias="bnts", mask="bnts", lengths="k")
    assert not check(case, UnderJax(implementation))


@pytest.mark.gpu
def test_late_rows_of_a_mask_and_dropout_beyond_32_bits():
    length, late = 73728, 16
    inputs = Case(length, length, heads=(1, 1), batch=()).inputs()
    inputs[3][:-late] = 0
    dropout = {"dropout_rate": 0.25, "dropout_rng": jax.random.key(3)}

    def mask_of(rows, columns):
        return (rows[:, None] * 3 + columns[None, :]) % 7 < 4

    @functools.partial(jax.jit, static_argnums=0)
    def run(implementation, query, key, value, d_output):
        mask = mask_of(jnp.arange(length), jnp.arange(length))
        attend = functools.partial(jax_fmha.attention, mask=mask, implementation=implementation, **dropout)
        output, pull_back = jax.vjp(attend, query, key, value)
        d_query, d_key, d_value = pull_back(d_output)
        return {"output": output[-late:], "d_query": d_query[-late:], "d_key": d_key, "d_value": d_value}

    query, key, value, d_output, d_residual = inputs
    last_rows = query[-late:], key, value, d_output[-late:], d_residual[-late:]
    mask = mask_of(np.arange(length - late, length), np.arange(length))
    want = dense_attention(*last_rows, mask=mask, first_row=length - late, dtype=np.float64, **dropout)
    # In one test, so that two processes never need this much memory at once.
    for implementation in ("cuda", "cuda:warp"):
        for name, got in run(implementation, *inputs[:4]).items():
            error = np.linalg.norm(np.asarray(got, np.float64) - want[name])
            assert error < 6e-3 * np.linalg.norm(want[name]), (implementation, name)


@pytest.mark.parametrize(("dtype", "other_id"), [("uint32", 2**31 + 5), ("int64", 2**32 + 5)])
def test_segment_ids_wider_than_int32(dtype, other_id):
    query, value = np.zeros((4, 1, 1), np.float32), np.float32([1, 3, 10, 30]).reshape(4, 1, 1)
    with jax.enable_x64():
        ids = jnp.asarray(np.array([5, 5, other_id, other_id], dtype))
        output = jax.jit(jax_fmha.attention)(query, query, value, segment_ids=ids)
    np.testing.assert_allclose(np.ravel(output), [2, 2, 20, 20], rtol=1e-6)


@pytest.mark.parametrize("sinks", [False, True])
def test_bias_that_is_the_same_for_all_keys(sinks):
    case = small(20, 30, dtype="float32", bias="bt", lengths="qk", sinks=sinks, residual_gradient=sinks)
    inputs = case.inputs()
    results = UnderJax("xla").run(case, inputs)
    assert not violations(case, inputs, results) and results["d_bias"].any() == sinks
