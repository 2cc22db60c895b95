"""Joins attention over disjoint sets of keys."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_fmha._attention import checks
from jax_fmha._attention.lse import weights_from
from jax_fmha._core.eager import one_program


def _merged(outputs: Sequence[Array], lses: Sequence[Array]) -> tuple[Array, Array]:
    """In the LSEs' dtype. Part by part, so that no outputs are stacked."""
    top = lax.stop_gradient(jnp.stack(lses).max(0))
    weights = [weights_from(lse, top) for lse in lses]
    total = jnp.where(top == -jnp.inf, 1, sum(weights[1:], weights[0]))
    terms = [
        (weight / total)[..., None] * x.astype(total.dtype)
        for weight, x in zip(weights, outputs, strict=True)
    ]
    return sum(terms[1:], terms[0]), top + jnp.log(total)


def merged_with_lse_lo(
    outputs: Sequence[Array], lses: Sequence[Array], lse_los: Sequence[Array]
) -> tuple[Array, Array, Array]:
    """Likewise, for LSEs so large that float32 lost some of each."""
    top = lax.stop_gradient(jnp.stack(lses).max(0))
    top = jnp.where(top == -jnp.inf, 0, top)
    output, above = _merged(outputs, [(x - top) + lo for x, lo in zip(lses, lse_los, strict=True)])
    lse = top + above
    return output, lse, jnp.where(above == -jnp.inf, 0, (top - lse) + above)


def merge_attention(
    outputs: Sequence[ArrayLike] | ArrayLike, residuals: Sequence[ArrayLike] | ArrayLike
) -> tuple[Array, Array]:
    """Gives the result of attention over all keys from its results over disjoint sets of them.

    Give `sinks` to only one of the parts, and each part the `query_offset` that its keys need.

    Args:
        outputs: a sequence of `[..., T, N, Hv]`, or one array that stacks them along its first axis.
        residuals: likewise of `[..., T, N]`, as `return_residual=True` gives them. The results of
            `layout="BNTH"` work too, and give results in that layout.

    Returns:
        The output, in the outputs' dtype, and the residual, as `attention` gives it. Both are differentiable.
            A row that saw no key in any part gives zeros and `-inf`.

    Raises:
        TypeError: for an argument of the wrong type or dtype.
        ValueError: for a bad shape or value.
    """
    return _run(*checks.parts(outputs, residuals))


@one_program()
def _run(outputs: Sequence[Array] | Array, residuals: Sequence[Array] | Array) -> tuple[Array, Array]:
    parts, lses = checks.partial_results(outputs, residuals)
    output, lse = _merged(parts, lses)
    return output.astype(parts[0].dtype), lse
