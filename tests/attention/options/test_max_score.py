"""`return_max_score` gives each head's true maximum, although the kernels' softmax keeps a stale one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.support.attention import paging
from tests.support.attention.calls import as_called
from tests.support.attention.case import Case
from tests.support.attention.dense import dense_attention
from tests.support.attention.ring import in_a_ring

pytestmark = pytest.mark.usefixtures("strict_promotion")

asking = functools.partial(Case, head_dim=16, max_score=True)


def assert_exact(got, inputs, options):
    with np.errstate(all="ignore"):
        want = dense_attention(*inputs, **options, dtype=np.float64, return_max_score=True)["max_score"]
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, want, 2e-6, equal_nan=False)


@pytest.mark.parametrize(
    "case",
    [
        asking(130, 520, batch=(3,), lengths="qk", sinks=True),
        asking(300, 300, head_dim=128, is_causal=True, scale=-1e-5, qkv=True, layout="BNTH"),
        asking(70, 400, dtype="float32", bias="ns", dropout=0.5),
        asking(131, 600, head_dim=64, bias="nts", segments="packed", scale=3.0),
        asking(2, 900, heads=(6, 2), batch=(3,), lengths="qk", sinks=True),  # Packed heads and split keys.
    ],
    ids=str,
)
@pytest.mark.exhaustive_for("standin and 300x300x128", "standin and 70x400x16", "standin and 131x600x64")
@pytest.mark.slow_except("xla and 130x520x16")
@pytest.mark.standin_atoms_for("130x520x16")
def test_it_is_exact(case, backend):
    case, backend = backend.fit(case)
    inputs, options = case.inputs(), case.options()
    inputs[:2] = (x.astype(jnp.bfloat16).astype(x.dtype) for x in inputs[:2])  # TF32 then rounds nothing.
    if case.sinks:
        options["sinks"] += options["sinks"].dtype.type(20)
    assert_exact(backend.forward(case, as_called(case), *inputs[:3], **options)["max_score"], inputs, options)


@pytest.mark.exhaustive_for("standin")
@pytest.mark.slow
def test_in_pages(implementation):
    case = asking(3, 640, is_causal=True, heads=(4, 2), batch=(3,), lengths="k", window=(300, 0))
    operands, options = paging.paged(case, case.inputs(), 16)
    _, got = jax_fmha.paged_attention(
        *operands, **options, return_max_score=True, implementation=implementation
    )
    assert_exact(got, case.inputs(), paging.as_contiguous(case))


@pytest.mark.exhaustive_for("standin")
@pytest.mark.slow
def test_in_a_ring_it_is_the_whole_sequences(cpu_implementation):
    case = asking(64, 64, is_causal=True, sinks=True)
    inputs, options = case.inputs(), case.options()
    ring = functools.partial(in_a_ring, **options, return_max_score=True, implementation=cpu_implementation)
    with jax.default_device("cpu"):
        assert_exact(jax.jit(lambda *xs: jax.vjp(ring, *xs, has_aux=True)[2])(*inputs[:3]), inputs, options)


@pytest.mark.exhaustive_for("standin")
@pytest.mark.slow
def test_scores_that_are_not_finite(implementation):
    case, bias = asking(70, 400, heads=(4, 4), batch=()), np.zeros((4, 1, 400), np.float32)
    lowest = np.finfo(np.float32).min
    bias[0, 0, 5], bias[1, 0, 5], bias[2], bias[3] = np.nan, np.inf, -np.inf, lowest
    _, got = jax_fmha.attention(
        *case.inputs()[:3], bias, return_max_score=True, implementation=implementation
    )
    np.testing.assert_array_equal(got, [np.nan, np.inf, -np.inf, lowest])


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_without_scores_it_is_minus_infinity(queries, keys):
    query, key = (np.ones((length, 2, 8), np.float32) for length in (queries, keys))
    _, got = jax_fmha.attention(query, key, key, sinks=np.ones(2), return_max_score=True)
    np.testing.assert_array_equal(got, [-np.inf] * 2)


@pytest.mark.parametrize("heads", [1, 2])  # With one, the mapped axis becomes the heads.
@pytest.mark.slow
def test_under_vmap_and_jvp_it_has_no_tangent(heads):
    x = np.random.default_rng(0).standard_normal((3, 9, heads, 8), np.float32)

    def max_score(x):
        return jax_fmha.attention(x, x, x, precision="highest", return_max_score=True)[1]

    got, tangent = jax.jvp(jax.vmap(max_score), (x,), (x,))
    np.testing.assert_allclose(got, np.einsum("btnh,bsnh->bnts", x, x).max((2, 3)) * 8**-0.5, 1e-6)
    assert not tangent.any()


def test_a_checkpoint_keeps_it():
    @functools.partial(jax.checkpoint, policy=jax_fmha.checkpoint_policy)
    def loss(x):
        output, max_score = jax_fmha.attention(x, x, x, return_max_score=True)
        return (output.astype(jnp.float32).sum((0, 2)) / max_score).sum()

    traced = jax.jit(jax.value_and_grad(loss)).trace(jax.ShapeDtypeStruct((256, 2, 64), jnp.bfloat16))
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@jax_fmha_attention_forward") == 1
