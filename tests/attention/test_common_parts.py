"""A part that all keys or values share, or a bias that grows with the position, multiplies no rounding error.

The accuracy rule is too lenient here, because the plain formula's 16-bit softmax has the same fault. The
yardstick is `jax.nn.dot_product_attention`, or for options that it lacks, a formula that rounds as it does.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.support.attention.case import Case
from tests.support.attention.dense import dense_attention
from tests.support.attention.ring import in_a_ring
from tests.support.backends import both_passes

pytestmark = pytest.mark.usefixtures("strict_promotion")

one = functools.partial(Case, batch=(1,))
GRADIENTS = "d_query", "d_key", "d_value"


def with_common_parts(case, key_part=16):
    """As the biases of the key's and the value's projections give."""
    inputs, rng = case.inputs(), np.random.default_rng(case.seed + 1)
    for i, size in ((1, key_part), (2, 4)):
        x = inputs[i]
        inputs[i] = (x.astype(np.float32) + size * rng.standard_normal(x.shape[-2:])).astype(x.dtype)
    return inputs


def error(got, want):
    return np.abs(np.asarray(got, np.float64) - want).max()


def jax_nn(query, key, value, **options):
    return jax.nn.dot_product_attention(query, key, value, **options, implementation="xla")


def pulled_back(function, primals, cotangent):
    return jax.jit(lambda primals, cotangent: jax.vjp(function, *primals)[1](cotangent))(primals, cotangent)


def assert_near_the_yardstick(case, inputs, got, centered=True, **options):
    """Without a center, the kernels keep the rounding of each score's gradient, and so does the yardstick."""
    options = case.options() | options
    tf32 = case.dtype == "float32" and case.precision != "highest"
    want = dense_attention(*inputs, **options, dtype=np.float64)
    yardstick = dense_attention(
        *inputs, **options, dtype=jnp.dtype(case.dtype), tf32=tf32, wide_softmax=True, wide_gradients=centered
    )
    for name in GRADIENTS:
        assert error(got[name], want[name]) <= 3 * error(yardstick[name], want[name]), name


@pytest.mark.parametrize(("is_causal", "key_part"), [(True, 16), (False, 16), (True, 3)])  # 3 raises no flag.
@pytest.mark.parametrize("length", [256, 320])  # From 257 on, the pass that holds keys gives dQ.
@pytest.mark.slow_except("256-True-16")
def test_biases_of_the_projections(length, is_causal, key_part, implementation):
    inputs = with_common_parts(one(length, length, is_causal=is_causal), key_part)
    want = dense_attention(*inputs, is_causal=is_causal, dtype=np.float64)
    ours = functools.partial(jax_fmha.attention, is_causal=is_causal, implementation=implementation)
    # On the CPU, where it does not round the score gradients.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"), jax.default_device("cpu"):
        theirs = pulled_back(functools.partial(jax_nn, is_causal=is_causal), inputs[:3], inputs[3])
    for name, got, other in zip(GRADIENTS, pulled_back(ours, inputs[:3], inputs[3]), theirs, strict=True):
        assert error(got, want[name]) <= 3 * error(other, want[name]), name


@pytest.mark.parametrize(
    "case",
    [
        one(300, 290, 128, heads=(4, 2)),
        one(270, 300, 40, "float16", is_causal=True, heads=(2, 1), reproducible=True),
        one(150, 140, 21, is_causal=True, value_dim=8),
        one(70, 90, 300, window=20),
        one(70, 90, 256, is_causal=True, softcap=50.0),
        one(270, 270, 32, softcap=50.0, dropout=0.1),
        one(70, 90, 32, softcap=50.0, sinks=True),
        Case(270, 280, 32, lengths="qk", is_causal=True, offset="each", heads=(2, 1)),
        Case(280, 280, 32, segments="packed", is_causal=True, dropout=0.1),
        one(270, 270, 32, sinks=True, is_causal=True, heads=(4, 2), traced_scale=True, gradients=()),
        one(100, 130, 32, residual_gradient=True, alibi=True, mask="nts"),
        one(270, 272, 32, bias="nts"),
        one(70, 90, 32, bias="ns", traced_scale=True),
        one(70, 90, 32, mods="every-index"),
        one(70, 90, 32, "float32", precision="default", is_causal=True),
    ],
    ids=str,
)
@pytest.mark.slow
@pytest.mark.standin_atoms_for("150x140x21", "70x90x300", "280x280x32", "100x130x32")
def test_with_options(case, backend):
    case, backend = backend.fit(case)
    inputs = with_common_parts(case)
    assert_near_the_yardstick(case, inputs, backend.run(case, inputs), not (case.softcap or case.mods))


@pytest.mark.parametrize("garbage", [0.0, 3e4])
@pytest.mark.parametrize("hidden_by", ["mask", "bias", "segment_ids", "mask_mod", "is_causal"])
@pytest.mark.slow_except("mask-30000.0")
def test_hidden_keys_may_hold_anything(hidden_by, garbage, implementation):
    """Most keys are hidden, so they would decide an estimate of the common part that counted them."""
    case = one(40, 200, 32, gradients=())
    inputs, real = with_common_parts(case), np.arange(200) < 40
    inputs[1][:, ~real] = garbage
    options = {
        "mask": real,
        "bias": np.where(real, 0, -1e9).astype(np.float32),
        "segment_ids": (np.zeros(40, np.int32), np.where(real, 0, -1).astype(np.int32)),
        "mask_mod": lambda t, b, h, p, j: j < 40,
        "is_causal": True,
    }
    options = {hidden_by: options[hidden_by]}
    assert_near_the_yardstick(case, inputs, both_passes(case, inputs, options, implementation), **options)


@pytest.mark.parametrize("length", [200, 300])
@pytest.mark.slow
def test_large_keys_do_not_spoil_a_short_document_of_small_ones(length, implementation):
    case, ids = one(length, length, 32), np.digitize(np.arange(length), [3, 15]).astype(np.int32)
    inputs = case.inputs()
    inputs[1][:, ids != 1] += inputs[1].dtype.type(1000)
    got = both_passes(case, inputs, {"segment_ids": ids}, implementation)["d_query"][:, ids == 1]
    want = dense_attention(*inputs, segment_ids=ids, dtype=np.float64)["d_query"][:, ids == 1]
    assert error(got, want) < 0.05 * np.abs(want).max()


@pytest.mark.slow
def test_one_large_key_of_a_short_example_is_no_common_part(implementation):
    case, lengths = one(1024, 1024, 16, is_causal=True), np.int32([16])
    inputs, options = case.inputs(), {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
    inputs[1][:, 0] = -30 * np.abs(inputs[1][:, 0])
    inputs[0][...] = np.abs(inputs[0])
    got = both_passes(case, inputs, options, implementation)["d_query"]
    want = dense_attention(*inputs, **options, is_causal=True, dtype=np.float64)["d_query"]
    assert error(got, want) < 0.02 * np.abs(want).max()


@pytest.mark.parametrize("length", [256, 320])
@pytest.mark.parametrize("odd_one", ["zero-padding", "first-key", "document", "one-head"])
@pytest.mark.slow
def test_part_that_some_keys_lack(odd_one, length, implementation):
    case, options = one(length, length, 32, is_causal=True, heads=(4, 2)), {}
    inputs, plain = with_common_parts(case), case.inputs()
    if odd_one == "zero-padding":
        for x in inputs:
            x[:, -6:] = 0
    elif odd_one == "document":
        inputs[1][:, 100:] *= inputs[1].dtype.type(-1)
        options["segment_ids"] = (np.arange(length) >= 100).astype(np.int32)
    else:
        which = np.s_[:, 0] if odd_one == "first-key" else np.s_[:, :, 0]
        inputs[1][which] = plain[1][which]
    got = both_passes(case, inputs, options, implementation)
    assert_near_the_yardstick(case, inputs, got, odd_one != "document", **options)


@pytest.mark.parametrize("length", [256, 320])
@pytest.mark.slow
def test_gain_on_the_keys(length, implementation):
    """Its gradient holds the common part times the sum of the keys' gradients, which should be zero."""
    inputs = with_common_parts(one(length, length, is_causal=True))
    key = np.float64(inputs[1])
    want = (dense_attention(*inputs, is_causal=True, dtype=np.float64)["d_key"] * key).sum((0, 1, 2))

    def gain_gradient(attention):
        d_key = pulled_back(functools.partial(attention, is_causal=True), inputs[:3], inputs[3])[1]
        return (np.float64(d_key) * key).sum((0, 1, 2))

    got = gain_gradient(functools.partial(jax_fmha.attention, implementation=implementation))
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        assert error(got, want) <= 3 * error(gain_gradient(jax_nn), want)


@pytest.mark.slow
def test_float16_keys_far_from_their_common_part(implementation):
    """One's distance from it is more than float16 holds."""
    case = one(300, 300, 16, "float16", scale=1e-5)
    inputs = case.inputs()
    inputs[1][...] = inputs[1] * 100 + 40000
    inputs[1][:, 5] = -40000
    assert_near_the_yardstick(case, inputs, both_passes(case, inputs, {}, implementation))


@pytest.mark.parametrize("options", [{}, {"sinks": np.float32([1, 30])}], ids=["plain", "sinks"])
@pytest.mark.slow
def test_in_a_ring(options, cpu_implementation):
    case = one(128, 128, 32, is_causal=True)
    inputs = with_common_parts(case)
    ring = functools.partial(in_a_ring, is_causal=True, **options, implementation=cpu_implementation)
    with jax.default_device("cpu"):
        got = dict(zip(GRADIENTS, pulled_back(ring, inputs[:3], inputs[3]), strict=True))
    assert_near_the_yardstick(case, inputs, got, cpu_implementation == "xla", **options)


@pytest.mark.slow
def test_forward_mode(implementation):
    inputs = with_common_parts(one(128, 128, 32))
    primals, tangents = tuple(inputs[:3]), tuple(one(128, 128, 32, is_causal=True).inputs()[:3])

    def tangent(attention, dtype):
        cast = functools.partial(jax.tree.map, lambda x: x.astype(dtype))
        attend = functools.partial(attention, is_causal=True)
        return np.float64(jax.jit(lambda *xs: jax.jvp(attend, *xs)[1])(cast(primals), cast(tangents)))

    got = tangent(functools.partial(jax_fmha.attention, implementation=implementation), jnp.bfloat16)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        theirs = tangent(jax_nn, jnp.bfloat16)
        with jax.default_matmul_precision("highest"):
            want = tangent(jax_nn, jnp.float32)
    assert error(got, want) <= 3 * error(theirs, want)


@pytest.mark.parametrize(
    ("rows", "batch", "options"),
    [
        (1, 1, {"is_causal": True}),
        (512, 1, {"is_causal": True}),
        (512, 2, {"is_causal": True}),
        (512, 2, {"key_value_seq_lengths": np.int32([512, 100])}),
        (512, 2, {"padding": np.where(np.arange(512) < [[[[512]]], [[[100]]]], 0, -1e9).astype(np.float32)}),
    ],
    ids=["one-row", "every-row", "shared", "shared-by-unlike-examples", "beside-a-padding-bias"],
)
@pytest.mark.slow_except("one-row")
def test_learned_slope_times_the_position(rows, batch, options, implementation):
    """Errors are the largest over several cotangents, for a gradient of two values has them by chance."""
    case, slopes = Case(512, 512, 16, batch=(batch,)), np.float32([0.25, 0.0625])
    inputs, positions = case.inputs(), np.broadcast_to(np.arange(512, dtype=np.float32), (1, 1, rows, 512))
    cotangents = np.random.default_rng(0).standard_normal((4, *inputs[3].shape)).astype(inputs[3].dtype)
    options = dict(options)
    padding = [options.pop("padding")] if "padding" in options else []

    def biases(slopes):
        return slopes[None, :, None, None] * positions, *padding

    def gradients(attention, joined=tuple):
        def attend(slopes):
            return attention(*inputs[:3], bias=joined(biases(slopes)), **options)

        return jax.jit(lambda xs: jax.lax.map(jax.vjp(attend, slopes)[1], xs)[0])(cotangents)

    bias = biases(slopes)
    exact = (
        dense_attention(*inputs[:3], x, inputs[4], bias=bias, **options, dtype=np.float64) for x in cotangents
    )
    want = np.stack([(x["d_bias"] * positions).sum((0, 2, 3)) for x in exact])
    got = gradients(functools.partial(jax_fmha.attention, implementation=implementation))
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        assert error(got, want) <= 3 * error(gradients(jax_nn, sum), want)


@pytest.mark.parametrize("keys", [256, 320])
@pytest.mark.parametrize("size", [4096.0, 2.0**24])
@pytest.mark.slow_except("4096.0-256")
def test_tied_scores_share_their_weight(size, keys, backend):
    case, backend = backend.fit(one(keys, keys, 64, heads=(1, 1)))
    if size > float(jnp.finfo(case.dtype).max):
        size = 8192.0
    inputs = case.inputs()
    inputs[1][...] = inputs[1][:, :1]
    for x in inputs[:2]:
        x *= x.dtype.type(size)
    want = np.broadcast_to(inputs[3].astype(np.float64).sum(1, keepdims=True) / keys, inputs[2].shape)
    assert error(backend.run(case, inputs)["d_value"], want) < 0.01 * np.abs(want).max()


@pytest.mark.parametrize("attention", [jax_fmha.attention, in_a_ring], ids=["alone", "ring"])
@pytest.mark.slow
def test_tied_scores_share_their_weight_in_forward_mode(attention, cpu_implementation):
    query, key, value, d_value, _ = one(64, 64, 16, heads=(1, 1)).inputs()
    query, key = (x * x.dtype.type(4096) for x in (query, np.broadcast_to(key[:, :1], key.shape)))
    attend = functools.partial(attention, query, key, implementation=cpu_implementation)
    with jax.default_device("cpu"):
        found = jax.jit(functools.partial(jax.jvp, attend))((value,), (d_value,))
    for got, x in zip(found, (value, d_value), strict=True):
        assert error(got, x.astype(np.float64).mean(1, keepdims=True)) < 0.005
