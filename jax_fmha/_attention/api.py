"""The public attention function."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from jax_fmha._attention import checks, cuda
from jax_fmha._attention.options import Options
from jax_fmha._attention.primitives import forward_p
from jax_fmha._backends import Implementation, check_implementation, current_precision


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    return_residual: bool = False,
    query_offset: ArrayLike | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: Array | None = None,
    broadcast_dropout: bool = False,
    score_mod: Callable[..., Array] | None = None,
    mask_mod: Callable[..., Array] | None = None,
    precision: jax.lax.PrecisionLike = None,
    reproducible: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """Computes `softmax(scale * query @ key.T) @ value` for each head, in memory linear in the lengths.

    Args:
        query: `[..., T, N, H]`; float16, bfloat16 or float32.
        key: `[..., S, K, H]`. Query head `n` uses key head `n // (N / K)`.
        value: `[..., S, K, Hv]`.
        scale: multiplies the scores; `H ** -0.5` by default. Zero and negative values work. A traced
            value is multiplied into the query, which rounds that once more.
        is_causal: query `i` sees keys `j <= i`.
        return_residual: also return each row's log-sum-exp: `[..., T, N]`, float32, differentiable.
        precision: for float32 inputs, as `jnp.dot` reads it: on a GPU, TF32 unless it is `"highest"`.
        reproducible: make gradients equal bit for bit from run to run. The output always is.
        implementation: `None` takes the kernels on CUDA and plain JAX elsewhere; `"cuda"` or `"xla"`
            forces one. On CUDA, a call that the kernels do not take raises rather than falls back.
            `"cuda:NAME"` also forces a family (`sm90`, `warp`) or one of the warp family's atoms (`ampere`,
            `tf32`, `turing`, `volta`, `fma`).

    The other options are not built yet. `explain` says which kernels a call would run.

    Returns:
        The output, `[..., T, N, Hv]` in the inputs' dtype, or `(output, residual)`. A row that sees no key
        gives zeros, zero gradients and a residual of `-inf`.

    Raises:
        TypeError, ValueError: for a bad argument.
        NotImplementedError: for an option that is not built yet.
    """
    checks.not_built(
        bias=bias is not None,
        mask=mask is not None,
        query_seq_lengths=query_seq_lengths is not None,
        key_value_seq_lengths=key_value_seq_lengths is not None,
        local_window_size=local_window_size is not None,
        query_offset=query_offset is not None,
        segment_ids=segment_ids is not None,
        softcap=softcap is not None,
        alibi_slopes=alibi_slopes is not None,
        sinks=sinks is not None,
        # The key and `broadcast_dropout` mean nothing at a rate of zero.
        dropout_rate=checks.finite_number("dropout_rate", dropout_rate) != 0,
        score_mod=score_mod is not None,
        mask_mod=mask_mod is not None,
    )
    query, key, value = (
        checks.operand("query", query),
        checks.operand("key", key),
        checks.operand("value", value),
    )
    checks.operands_agree(query, key, value)
    check_implementation(implementation)
    if isinstance(scale, jax.core.Tracer):
        query, scale = (query.astype("float32") * checks.traced_scale(scale)).astype(query.dtype), 1.0
    options = Options(
        scale=query.shape[-1] ** -0.5 if scale is None else checks.finite_number("scale", scale),
        causal=checks.flag("is_causal", is_causal),
        precision=current_precision(precision),
        reproducible=checks.flag("reproducible", reproducible),
        implementation=implementation,
    )
    if options.needs_cuda and query.size and key.size:
        cuda.problem_of(query, value, options)  # Refuses now what lowering would refuse later.
    output, residual = forward_p.bind(query, key, value, options=options)
    return (output, residual) if checks.flag("return_residual", return_residual) else output
