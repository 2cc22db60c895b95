"""Joins attention over disjoint sets of keys."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_fmha._attention import checks
from jax_fmha._attention.autodiff.saved import weights_from
from jax_fmha._core.eager import one_program


def merged(outputs: Sequence[Array], residuals: Sequence[Array]) -> tuple[Array, Array]:
    """In the residuals' dtype. Part by part, so that nothing is stacked."""
    top = lax.stop_gradient(jnp.stack(residuals).max(0))
    weights = [weights_from(residual, top) for residual in residuals]
    total = jnp.where(top == -jnp.inf, 1, sum(weights[1:], weights[0]))
    terms = [
        (weight / total)[..., None] * x.astype(total.dtype)
        for weight, x in zip(weights, outputs, strict=True)
    ]
    return sum(terms[1:], terms[0]), top + jnp.log(total)


def merged_with_remainders(
    outputs: Sequence[Array], residuals: Sequence[Array], remainders: Sequence[Array]
) -> tuple[Array, Array, Array]:
    """Likewise, for residuals so large that float32 lost some of each; see `Saved`."""
    top = lax.stop_gradient(jnp.stack(residuals).max(0))
    top = jnp.where(top == -jnp.inf, 0, top)
    output, above = merged(outputs, [(x - top) + lost for x, lost in zip(residuals, remainders, strict=True)])
    residual = top + above
    return output, residual, jnp.where(above == -jnp.inf, 0, (top - residual) + above)


def merge_attention(
    outputs: Sequence[ArrayLike] | ArrayLike, residuals: Sequence[ArrayLike] | ArrayLike
) -> tuple[Array, Array]:
    """Gives the result of attention over all keys from its results over disjoint sets of them.

    Give `sinks` to only one of the parts, and each part the `query_offset` that its keys need.

    Args:
        outputs: a sequence of `[..., T, N, Hv]`, or one array that stacks them along its first axis.
        residuals: likewise of `[..., T, N]`, as `return_residual=True` gives them.

    Returns:
        The output, in the outputs' dtype, and the residual, as `attention` gives it. Both are differentiable.
        A row that saw no key in any part gives zeros and `-inf`.
    """
    return _run(*checks.parts(outputs, residuals))


@one_program()
def _run(outputs: Sequence[Array] | Array, residuals: Sequence[Array] | Array) -> tuple[Array, Array]:
    parts, logs = checks.partial_results(outputs, residuals)
    output, residual = merged(parts, logs)
    return output.astype(parts[0].dtype), residual
