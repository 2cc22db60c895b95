"""Derivatives whose terms cancel do not keep the rounding of the output in their place."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.support.accuracy import check
from tests.support.attention.case import Case
from tests.support.attention.dense import dense_attention
from tests.support.attention.ring import in_a_ring
from tests.support.backends import OnStandIn

pytestmark = pytest.mark.usefixtures("strict_promotion")

small = functools.partial(Case, head_dim=16, batch=(1,))


@pytest.mark.parametrize(
    "case",
    [
        small(70, 90, dropout=0.1),
        small(3, 600, dropout=0.6, dtype="float16"),  # Its keys are split.
        small(70, 70, dropout=0.3, head_dim=21, value_dim=300),
        small(200, 130, dropout=0.1, head_dim=72, lengths="qk", residual_gradient=True),
    ],
    ids=str,
)
@pytest.mark.slow_except("70x90x16")
def test_one_key_under_dropout(case, backend):
    """Its weight is 1 whatever its score, so the output gives the query and the key no gradient."""
    chosen = np.random.default_rng(0).integers(case.keys, size=(case.queries, 1))
    assert not check(case, backend, mask=np.arange(case.keys) == chosen)


@pytest.mark.slow
def test_short_documents_under_dropout(backend):
    options = {"bias": "bs", "lengths": "qk", "window": (128, 127), "segments": "packed", "softcap": 2.5}
    assert not check(
        Case(227, 262, 128, heads=(2, 1), batch=(3,), alibi=True, dropout=0.1, **options), backend
    )


FAR = 8192


def by_position(t, s, b, h, p, j):
    """ALiBi as BLOOM writes it, far into a sequence."""
    return s + t.weights[h] * (j + FAR).astype(s.dtype)


SLOPES = np.float32([2**-4, 2**-6])
# With the array that a row's common term belongs to.
COMMON_TERMS = {
    "table": ({"score_mod": by_position, "table_weights": SLOPES}, "d_table_weights"),
    "slopes": ({"alibi_slopes": SLOPES, "query_offset": FAR}, "d_alibi_slopes"),
}


def check_beside_a_common_term(term, case, backend):
    """The accuracy rule would pass any value here, for the plain formula's 16-bit weights do not sum to 1."""
    case, backend = backend.fit(dataclasses.replace(case, gradients=("alibi_slopes",)))
    (options, name), inputs = COMMON_TERMS[term], case.inputs()
    want = dense_attention(*inputs, **(case.options() | options), dtype=np.float64)[name]
    got = backend.run(case, inputs, **options)[name]
    np.testing.assert_allclose(got, want, atol=0.01 * np.abs(want).max())


@pytest.mark.parametrize(
    ("term", "case"),
    [
        ("table", small(150, 140, is_causal=True)),
        ("slopes", small(70, 90, dtype="float16", lengths="qk", heads=(2, 1), batch=(2,))),
        ("table", small(70, 90, dropout=0.1, mask="ts", head_dim=72)),
        ("table", small(70, 90, head_dim=300)),
        ("slopes", small(70, 90, softcap=30.0)),
    ],
    ids=str,
)
@pytest.mark.slow_except("table-150x140x16")
def test_gradient_beside_a_common_term(term, case, backend):
    check_beside_a_common_term(term, case, backend)


@pytest.mark.parametrize("term", COMMON_TERMS)
@pytest.mark.slow
def test_plain_jax_gradient_beside_kernels_that_round_otherwise(term, standin):
    check_beside_a_common_term(term, small(70, 90, reproducible=True), OnStandIn(standin, "tf32"))


@pytest.mark.slow
def test_correction_leaves_what_a_sink_and_the_residual_truly_add(backend):
    assert not check(
        small(70, 90, mods="every-index", sinks=True, residual_gradient=True, lengths="q"), backend
    )


def _attend(attention, inputs, first, weights):
    return attention(*inputs, score_mod=lambda s, b, h, p, j: s + weights[h] * (j + first).astype(s.dtype))


def _tangent(attend):
    return jax.jvp(attend, (SLOPES,), (np.ones(2, np.float32),))[1]


def _gradient(attend):
    return jax.grad(lambda weights: attend(weights).astype(jnp.float32).sum())(SLOPES)


@pytest.mark.parametrize(
    ("attention", "derivative"),
    [(jax_fmha.attention, _tangent), (in_a_ring, _gradient), (in_a_ring, _tangent)],
    ids=["jvp", "ring-grad", "ring-jvp"],
)
@pytest.mark.slow
def test_common_term_changes_no_derivative(attention, derivative):
    inputs = small(72, 88).inputs()[:3]
    from_key = jax.jit(lambda first: derivative(functools.partial(_attend, attention, inputs, first)))
    with jax.default_device("cpu"):
        got, want = (np.float64(from_key(first)) for first in (FAR, 0))
    assert np.linalg.norm(got - want) < 0.01 * np.linalg.norm(want)
