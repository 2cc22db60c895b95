"""Derivatives in which a term common to a row's scores multiplies no rounding error.

A row's score gradients should sum to zero, but `delta` comes from the rounded output. The exact remedy is a
pass that sums them, and so corrects `delta`. The kernels have two cheaper ones; see
docs/reference/accuracy.md.
"""

from collections.abc import Collection
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_fmha._attention import passes
from jax_fmha._attention.autodiff import row_terms
from jax_fmha._attention.autodiff.saved import delta_of, saved_of
from jax_fmha._attention.cuda import key_center
from jax_fmha._attention.cuda.problem import Shaped
from jax_fmha._attention.operands import Names, batch_of, primal, result_types
from jax_fmha._attention.options import Options
from jax_fmha._attention.parallel import ring
from jax_fmha._core.sharding import Named

_DERIVED = "output", "residual", "remainder"
_HIDES_BY_EXAMPLE = "key_lengths", "query_offset", "query_segments", "mask", "slopes", "origins"


class Remedies(NamedTuple):
    shift_pass: bool  # For every head, as a call of its own.
    of_keys: tuple[str, ...]  # Which of key_center.py's results the main call takes.
    balances_bias: bool


def _can_balance(arrays: Shaped, options: Options) -> bool:
    """Each row of the bias's gradient must be one row of scores, or a sum of rows that see the same keys."""
    *examples, rows, columns = result_types(arrays, ["d_bias"], options)["d_bias"].shape
    queries, heads = arrays["query"].shape[-3:-1]
    alike = examples == [*batch_of(arrays), heads] or not any(name in arrays for name in _HIDES_BY_EXAMPLE)
    return (rows, columns) == (queries, arrays["key"].shape[-3]) and options.mods.score is None and alike


def remedies(uses_kernels: bool, arrays: Shaped, wanted: Collection[str], options: Options) -> Remedies:
    """The cheapest for these gradients. That of the values needs none."""
    needy = set(wanted) - {"d_value"}
    if not uses_kernels or options.ring_axis is not None:  # In a ring, no call has all of a row's keys.
        return Remedies(bool(needy), (), False)
    balances = "d_bias" in needy and _can_balance(arrays, options)
    shift_pass = bool(needy - {"d_query", "d_key", *["d_bias"] * balances})
    # With slopes other than 1, the gradients that multiply the keys have no known sum.
    centers = "d_query" in needy and options.softcap is None and options.mods.slope is None
    of_keys = ("key_center",) * centers + ("key_flags",) * (bool(needy) and not shift_pass)
    return Remedies(shift_pass, of_keys, balances and not shift_pass)


def _true_sums(arrays: Named, options: Options) -> Array:
    """Of each row's score gradients: [..., T, N]."""
    saved, d_residual = saved_of(arrays), arrays.get("d_residual")
    sums = jnp.zeros_like(saved.residual) if d_residual is None else d_residual
    if "sinks" in arrays:
        sums += row_terms.weights(saved) * delta_of(saved, arrays["d_output"], d_residual, options)
    return jnp.where(saved.residual == -jnp.inf, 0, sums)


def _shift_pass(uses_kernels: bool, arrays: Named, wanted: Names, options: Options) -> tuple[Named, Named]:
    """The operand that corrects delta, and the scale's gradient if it is wanted."""
    of_scale = ("d_row_scale", "mean_by_scale") if "d_scale" in wanted else ()
    sums = ring.over_all_keys(passes.backward, uses_kernels, arrays, ("d_shift", *of_scale), options)
    error = sums["d_shift"] - _true_sums(arrays, options)
    found = {}
    if of_scale:
        found["d_scale"] = (sums["d_row_scale"] - error * sums["mean_by_scale"]).sum((-2, -1))
    return {"d_residual": arrays.get("d_residual", 0) - error}, found


def _balanced(d_bias: Array, true_sums: Array) -> Array:
    """Takes each row's error from its cells. It was spread by the weights, for which their sizes stand in."""
    summed = [axis for axis, size in enumerate(d_bias.shape[:-2]) if size == 1]
    error = d_bias.sum(-1, keepdims=True) - true_sums.mT[..., None].sum(summed, keepdims=True)
    total = jnp.abs(d_bias).sum(-1, keepdims=True)
    return d_bias - jnp.abs(d_bias) * (error / jnp.where(total == 0, 1, total))


def _gradients(uses_kernels: bool, arrays: Named, wanted: Names, options: Options) -> Named:
    chosen = remedies(uses_kernels, arrays, wanted, options)
    of_keys = key_center.find(arrays, options) if chosen.of_keys else {}
    center = {name: of_keys[name] for name in chosen.of_keys}
    corrected, found = _shift_pass(uses_kernels, arrays, wanted, options) if chosen.shift_pass else ({}, {})
    if rest := tuple(name for name in wanted if name not in found):
        found |= ring.over_all_keys(passes.backward, uses_kernels, arrays | center | corrected, rest, options)
    if "key_center" in center and arrays.keys() & {"sinks", "d_residual"}:
        # The rows have true sums, whose share of the center the kernels left out too.
        query, scale = (
            arrays["query"],
            arrays["scale"][..., None, None] if "scale" in arrays else options.scale,
        )
        by_head = jnp.repeat(center["key_center"], query.shape[-2] // arrays["key"].shape[-2], -2)
        share = (scale * _true_sums(arrays, options))[..., None] * by_head.astype(jnp.float32)
        found["d_query"] = found["d_query"].astype(jnp.float32) + share
    if chosen.balances_bias:
        found["d_bias"] = _balanced(found["d_bias"], _true_sums(arrays, options))
    return found


def _for_plain_jax(after_kernels: bool, arrays: Named, options: Options) -> Named:
    """Weights sum to 1 only against a residual whose scores were rounded as theirs are."""
    if not after_kernels:
        return arrays
    operands = {name: x for name, x in arrays.items() if name == primal(name) and name not in _DERIVED}
    found = ring.over_all_keys(passes.forward, False, operands, _DERIVED, options)
    return arrays | {name: found[name] for name in ("residual", "remainder")}


def backward(uses_kernels: bool, arrays: Named, wanted: Names, options: Options) -> Named:
    """The kernels give what they can, and plain JAX the rest. Each corrects its own rounding."""
    if passes.is_empty(arrays):
        return passes.zeros(arrays, wanted, options)
    if "d_output" not in arrays:
        arrays = arrays | {"d_output": jnp.zeros_like(arrays["output"])}
    own = tuple(name for name in wanted if uses_kernels and name in passes.kernel_gradients(options))
    found = _gradients(True, arrays, own, options) if own else {}
    if rest := tuple(name for name in wanted if name not in own):
        found |= _gradients(False, _for_plain_jax(uses_kernels, arrays, options), rest, options)
    return found


def tangent(uses_kernels: bool, arrays: Named, wanted: Names, options: Options) -> Named:
    """A first walk finds each row's mean tangent, and the second takes it out before anything is rounded."""
    if passes.is_empty(arrays):
        return passes.zeros(arrays, wanted, options)
    arrays = _for_plain_jax(uses_kernels, arrays, options)

    def walk(arrays: Named, name: str) -> Array:
        return ring.over_all_keys(passes.tangent, False, arrays, (name,), options)[name]

    mean = walk(arrays, "d_residual")
    d_output = walk(arrays | {"d_shift": -mean}, "d_output")
    if "sinks" in arrays:  # Moved with the scores, they leave the output as it was.
        d_output += row_terms.tangent(saved_of(arrays), -mean * options.dropout_scale)[0].astype(
            d_output.dtype
        )
    return {"d_output": d_output, "d_residual": mean}
