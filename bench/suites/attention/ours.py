"""jax_fmha with a case's options, or its variant, as `score_mod` and `mask_mod`."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

import jax_fmha
from bench.suites.attention import variants
from bench.suites.attention.cases import Case, Pass
from bench.suites.attention.page import recipes
from bench.suites.attention.programs import JaxProgram


def options_as_functions(case: Case, pass_: Pass) -> JaxProgram:
    """Beside a softcap or ALiBi the causal mask stays built in, so that one thing differs at a time."""

    def score_mod(score: Array, b: Array, h: Array, p: Array, j: Array) -> Array:
        if case.softcap:
            score = case.softcap * jnp.tanh(score / case.softcap)
        if case.alibi:
            score -= jnp.asarray(case.alibi_slopes())[h] * abs(p - j)
        return score

    if case.softcap or case.alibi:
        attend = functools.partial(jax_fmha.attention, score_mod=score_mod, is_causal=case.causal)
    else:
        mask_mod = (lambda b, h, p, j: j <= p) if case.causal else None
        attend = functools.partial(jax_fmha.attention, mask_mod=mask_mod)
    return JaxProgram(attend, case, pass_)


def _mask_mod(mask: variants.Mask) -> Callable[..., Array]:
    match mask:
        case variants.PrefixLM(lengths):
            return recipes().prefix_lm(lengths)
        case variants.Neighbourhood(height, width, size):
            return recipes().neighbourhood(height, width, size)
        case variants.BlockSparse(block_size=block_size):
            return recipes().block_sparse(mask.layout(), block_size)
        case variants.Chunked(size):
            return recipes().chunked(size)


def with_recipes(case: Case, pass_: Pass) -> JaxProgram:
    def attend(query: Array, key: Array, value: Array, trained: Array | None = None) -> Array:
        score_mod = None
        if case.t5:
            table = case.t5.table(case.query_heads) if trained is None else trained
            score_mod = recipes().t5_bias(table, case.t5.max_distance)
        mask_mod = _mask_mod(case.mask) if case.mask else None
        return jax_fmha.attention(
            query, key, value, is_causal=case.causal, score_mod=score_mod, mask_mod=mask_mod
        )

    return JaxProgram(attend, case, pass_)
