"""Several biases give what their sum would, and none is expanded."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.support.accuracy import check, violations
from tests.support.attention.case import Case
from tests.support.backends import both_passes
from tests.support.xla import programs

pytestmark = pytest.mark.usefixtures("strict_promotion")

KEYS = (("bs", "float32"),)
FOUR = ("nts", "float16"), ("bt", "float32"), ("ts", "bfloat16")


@pytest.mark.parametrize(
    "case",
    [
        Case(140, 280, 32, bias="nts", more_biases=KEYS),
        Case(300, 296, 128, bias="bs", more_biases=FOUR, is_causal=True, sinks=True, heads=(4, 2)),
        Case(200, 131, 64, bias="ns", more_biases=(("bnts", "float32"),), lengths="qk", reproducible=True),
        Case(3, 700, 16, bias="bns", more_biases=KEYS, heads=(8, 2)),
    ],
    ids=str,
)
@pytest.mark.exhaustive_for("standin and 300x296x128", "standin and 200x131x64", "standin and 3x700x16")
@pytest.mark.slow_except("xla and 140x280x32")
@pytest.mark.standin_atoms_for("140x280x32")
def test_each_has_its_own_gradient(case, backend):
    assert not check(case, backend)


@pytest.mark.parametrize("hidden", [-1e9, float(jnp.finfo(jnp.bfloat16).min)], ids=["large", "lowest"])
@pytest.mark.exhaustive_for("standin")
@pytest.mark.slow
def test_masks_act_as_their_sum(hidden, implementation):
    """The first row is hidden by one, and the second example by the other. Two lowest values give -inf."""
    case, rng = Case(140, 280, 32, gradients=()), np.random.default_rng(0)
    pairs, keys = rng.random((2, 140, 280)) < 0.3, rng.random((2, 1, 1, 280)) < 0.3
    pairs[:, 0] = keys[1] = True
    biases = np.where(pairs, hidden, 0).astype(jnp.bfloat16), np.where(keys, hidden, 0).astype(np.float32)
    with np.errstate(over="ignore"):
        total = biases[0].astype(np.float32) + biases[1]
    got, want = (both_passes(case, case.inputs(), {"bias": x}, implementation) for x in (biases, total))
    assert np.isneginf(got["residual"][1, 0]).all() == (hidden != -1e9)
    for name, x in got.items():
        np.testing.assert_allclose(np.float32(x), np.float32(want[name]), 2**-7, 2**-9, False, name)


@pytest.mark.exhaustive_for("standin")
@pytest.mark.slow
def test_shared_bias_is_trained_beside_a_mask(implementation):
    case = Case(140, 280, 32, bias="nts", batch=(3,))
    (*operands, d_output, _), pair = case.inputs(), case.options()["bias"]
    mask = np.where(np.random.default_rng(0).random((3, 1, 1, 280)) < 0.2, -1e9, 0).astype(np.float32)

    def attend(pair):
        return jax_fmha.attention(*operands, (pair, mask), implementation=implementation)

    (d_pair,) = jax.jit(lambda pair: jax.vjp(attend, pair)[1](d_output))(pair)
    assert not violations(case, case.inputs(), {"d_bias": np.asarray(d_pair)}, bias=(pair, mask))


def test_a_mask_costs_no_shift_pass_and_no_expanded_array():
    def gradients(x, pair, mask):
        return jax.grad(lambda x, pair: jax_fmha.attention(x, x, x, (pair, mask)).sum(), (0, 1))(x, pair)

    shapes = (96, 1024, 4, 32), (1, 4, 1024, 1024), (96, 1, 1, 1024)
    traced = jax.jit(gradients).trace(*(jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert re.findall(r"@jax_fmha_attention_(\w+)", text) == ["forward", "key_center", "backward"]
    sizes = (
        math.prod(map(int, dims.split("x"))) for dims in re.findall(r"tensor<([\dx]+)x(?:bf16|f32|i1)>", text)
    )
    assert max(sizes) == math.prod(shapes[0])


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.exhaustive_for("standin")
@pytest.mark.slow
def test_sharded(mode, cpu_implementation):
    case = Case(70, 72, 16, bias="nts", more_biases=KEYS, max_score=True)
    mesh = programs.mesh_of(jax.devices("cpu"), mode, data=2, model=2)
    rows, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("data", None, "model"), jax.P()))

    def jit(run):
        return lambda *xs: jax.jit(run)(*jax.device_put(xs[:5], rows), jax.device_put(xs[5], whole))

    results = both_passes(case, case.inputs(), {}, cpu_implementation, jit=jit)
    assert not violations(case, case.inputs(), results)


@pytest.mark.slow
def test_flax_adapter_takes_them():
    x, bias = np.random.default_rng(0).standard_normal((2, 8, 1, 8), np.float32)
    parts = bias[:, 0], bias[:1, 0]
    got = jax_fmha.flax.make_attention_fn(bias=parts)(x, x, x)
    np.testing.assert_allclose(got, jax_fmha.attention(x, x, x, parts[0] + parts[1]), atol=1e-6)


@pytest.mark.parametrize(
    ("bias", "error", "message"),
    [
        ((np.zeros(3),) * 5, ValueError, "up to 4 arrays, but got 5; first add some"),
        ((np.zeros(3), np.zeros(4)), ValueError, r"bias\[1\] must broadcast"),
        ((np.zeros(3), np.zeros(3, bool)), TypeError, r"bias\[1\] must be an array of floats, but got bool"),
        ((0.0, 1.0, 2.0), TypeError, r"bias\[0\] must be an array of floats, but got float"),
        ([np.zeros(3), np.zeros(3)], TypeError, r"use tuple\(bias\)"),
    ],
)
def test_bad_biases_are_named(bias, error, message):
    x = np.zeros((3, 2, 8), np.float32)
    with pytest.raises(error, match=message):
        jax_fmha.attention(x, x, x, bias)
