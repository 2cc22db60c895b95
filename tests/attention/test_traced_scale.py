"""A traced scale is applied to the float32 scores, as a Python number is, and has a gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.support.accuracy import check
from tests.support.attention import paging
from tests.support.attention.case import Case
from tests.support.attention.dense import dense_attention
from tests.support.attention.ring import in_a_ring

pytestmark = pytest.mark.usefixtures("strict_promotion")

traced = functools.partial(Case, traced_scale=True, batch=(1,))


def times(x, factor):
    return (x.astype(np.float32) * factor).astype(x.dtype)


@pytest.mark.parametrize(
    ("dtype", "factors", "scale"), [("bfloat16", (4, 4), 128**-0.5), ("float16", (200, 1 / 2000), 100.0)]
)
@pytest.mark.slow
def test_it_gives_the_results_of_a_number(dtype, factors, scale, implementation):
    query, key, value, d_output, _ = traced(130, 150, 128, dtype).inputs()
    operands = times(query, factors[0]), times(key, factors[1]), value

    def results(scale):
        attend = functools.partial(jax_fmha.attention, scale=scale, implementation=implementation)
        output, pull_back = jax.vjp(attend, *operands)
        return output, *pull_back(times(d_output, 2**-6))

    for got, want in zip(jax.jit(results)(scale), jax.jit(lambda: results(scale))(), strict=True):
        assert np.isfinite(np.float32(got)).all()
        np.testing.assert_allclose(
            np.float32(got), np.float32(want), atol=2**-9 * np.abs(np.float32(want)).max()
        )


@pytest.mark.slow
def test_learned_scale_of_unit_vectors(implementation):
    inputs = traced(256, 256).inputs()
    inputs[:2] = (times(x, 1 / np.linalg.norm(np.float32(x), axis=-1, keepdims=True)) for x in inputs[:2])
    scale = np.asarray(100, np.float32)

    def loss(scale):
        output = jax_fmha.attention(*inputs[:3], scale=scale, implementation=implementation)
        return jnp.vdot(output.astype(jnp.float32), np.float32(inputs[3]), precision="highest")

    want = dense_attention(*inputs, scale=scale, dtype=np.float64)["d_scale"]
    np.testing.assert_allclose(jax.jit(jax.grad(loss))(scale), want, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "case",
    [
        traced(300, 280, 128, is_causal=True, heads=(4, 2)),
        traced(70, 90, 16, scale=0.0, is_causal=True),
        traced(70, 90, 300, scale=-0.05, sinks=True, residual_gradient=True),
        traced(70, 90, 21, softcap=2.5, dropout=0.2, lengths="qk", batch=(2,)),
        traced(70, 90, 16, mods="every-index", bias="nts"),
        traced(3, 600, 64, "float16", heads=(8, 2)),  # Its heads are packed and its keys split.
        traced(130, 130, 256, gradients=()),
        traced(270, 300, 64, gradients=()),
    ],
    ids=str,
)
@pytest.mark.slow_except("70x90x21")
@pytest.mark.standin_atoms_for("70x90x21", "70x90x300", "3x600x64")
def test_accuracy(case, backend):
    assert not check(case, backend)


@pytest.mark.slow_except("xla")
def test_each_example_of_a_vmap_has_its_own(implementation):
    inputs, scales = traced(270, 270, 16).inputs(), np.float32([0.1, -0.5, 0.25])

    def gradients(scale, with_scale):
        def attend(query, moving):
            return jax_fmha.attention(
                query, *inputs[1:3], scale=moving if with_scale else scale, implementation=implementation
            )

        return jax.vjp(attend, inputs[0], scale)[1](inputs[3])

    exact = [dense_attention(*inputs, scale=np.asarray(scale), dtype=np.float64) for scale in scales]
    for with_scale in (False, True):
        found = jax.jit(jax.vmap(functools.partial(gradients, with_scale=with_scale)))(scales)
        for name, got in zip(("d_query", "d_scale")[: 1 + with_scale], found, strict=False):
            want = np.stack([x[name] for x in exact])
            np.testing.assert_allclose(np.float64(got), want, atol=0.01 * np.abs(want).max())


@pytest.mark.parametrize("attention", [jax_fmha.attention, in_a_ring], ids=["alone", "ring"])
@pytest.mark.slow
def test_first_and_second_derivatives(attention, cpu_implementation):
    inputs = traced(64, 64, 16, "float16").inputs()

    def exact(scale):
        return dense_attention(*inputs, scale=np.asarray(scale), is_causal=True, dtype=np.float64)["d_scale"]

    def loss(scale):
        output = attention(*inputs[:3], scale=scale, is_causal=True, implementation=cpu_implementation)
        return jnp.vdot(output.astype(jnp.float32), np.float32(inputs[3]))

    with jax.default_device("cpu"):
        reverse, forward, second = jax.jit(
            lambda x: (jax.grad(loss)(x), jax.jacfwd(loss)(x), jax.jacfwd(jax.grad(loss))(x))
        )(0.25)
    np.testing.assert_allclose([reverse, forward], exact(0.25), rtol=0.01)
    np.testing.assert_allclose(second, (exact(0.2501) - exact(0.2499)) / 0.0002, rtol=0.02)


@pytest.mark.slow
def test_paged(implementation):
    case = Case(2, 64, 32, is_causal=True, lengths="k", offset="each")
    operands, options = paging.paged(case, case.inputs(), 16)
    attend = functools.partial(jax_fmha.paged_attention, *operands, **options, implementation=implementation)
    got, want = jax.jit(lambda x: attend(scale=x))(0.75), jax.jit(lambda: attend(scale=0.75))()
    np.testing.assert_allclose(np.float32(got), np.float32(want), atol=2**-8)
