"""The terms of the derivatives that need only each row's output and LSE, and so no kernel."""

import jax.numpy as jnp
from jax import Array

from jax_fmha._attention.lse import delta_of, initial_lse, weights_from
from jax_fmha._attention.operands import BIAS_GRADIENTS
from jax_fmha._attention.options import Options
from jax_fmha._attention.padding import fill_past
from jax_fmha._core.sharding import Named

Tangents = tuple[Array, Array]  # Of the output and the LSE.


def _sink_weights(arrays: Named) -> Array:
    return weights_from(initial_lse(arrays["lse"].shape, arrays), arrays["lse"], arrays["lse_lo"])


def _scaled_output(arrays: Named, factors: Array) -> Array:
    return (factors[..., None] * arrays["output"].astype(factors.dtype)).astype(arrays["output"].dtype)


def _sink_tangents(arrays: Named, d_sinks: Array) -> Tangents:
    """`d_sinks` is [..., T|1, N]."""
    # Transposed, this fill stops the cotangents of rows past the length.
    d_lse = fill_past(arrays.get("query_lengths"), _sink_weights(arrays) * d_sinks)
    return _scaled_output(arrays, -d_lse), d_lse


def _row_bias_tangents(arrays: Named, d_bias: Array) -> Tangents:
    """A bias that is the same for all of a row's keys moves them only against the sink. Summed over the keys,
    its gradient would be the rounding errors of terms that cancel."""
    shift = jnp.where(arrays["lse"] == -jnp.inf, 0, d_bias.squeeze(-1).mT.astype(arrays["lse"].dtype))
    return _scaled_output(arrays, _sink_weights(arrays) * shift), (1 - _sink_weights(arrays)) * shift


def split_off(arrays: Named, tangents: Named, options: Options) -> tuple[list[Tangents], Named]:
    """The terms of those tangents that have a closed form, which JAX transposes, and the other tangents."""
    terms, rest = [], dict(tangents)
    if "d_sinks" in rest:
        terms.append(_sink_tangents(arrays, rest.pop("d_sinks")[..., None, :]))
    for name in BIAS_GRADIENTS:
        if name in rest and rest[name].shape[-1] == 1 and options.mods.score is None:
            terms.append(_row_bias_tangents(arrays, rest.pop(name)))
    return terms, rest


def with_sink_shifted(d_output: Array, arrays: Named, d_shift: Array, options: Options) -> Array:
    """Shifted along with the scores, the sinks leave the output as it was."""
    if "sinks" not in arrays:
        return d_output
    return d_output + _sink_tangents(arrays, d_shift * options.kept_scale)[0].astype(d_output.dtype)


def has_true_sums(arrays: Named) -> bool:
    """Whether `true_sums` can be other than zero."""
    return "sinks" in arrays or "d_lse" in arrays


def true_sums(arrays: Named, options: Options) -> Array:
    """What each row's score gradients would sum to without rounding: [..., T, N]."""
    sums = arrays["d_lse"] if "d_lse" in arrays else jnp.zeros_like(arrays["lse"])
    if "sinks" in arrays:
        sums += _sink_weights(arrays) * delta_of(arrays, options)
    return jnp.where(arrays["lse"] == -jnp.inf, 0, sums)
