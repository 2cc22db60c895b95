"""Derivatives in which a term common to a row's scores does not amplify rounding errors.

A row's dS should sum to zero, but delta comes from the rounded output. The exact remedy is the shift pass,
which sums dS and so corrects delta. The kernels have two cheaper ones; see docs/reference/accuracy.md.
"""

from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fmha import _extension
from jax_fmha._attention import passes
from jax_fmha._attention.autodiff import row_terms
from jax_fmha._attention.cuda import key_center
from jax_fmha._attention.layout import in_parts
from jax_fmha._attention.operands import (
    BIAS_GRADIENTS,
    BIASES,
    KERNEL_TANGENTS,
    Names,
    Shaped,
    batch_of,
    primal,
    result_types,
)
from jax_fmha._attention.options import Options
from jax_fmha._attention.parallel import ring
from jax_fmha._core.sharding import Named

_DERIVED = "output", "lse", "lse_lo"
_HIDES_BY_EXAMPLE = "key_lengths", "query_offset", "window", "query_segments", "mask", "slopes", "origins"


class _Remedies(NamedTuple):
    shift_pass: bool  # For every head, as a call of its own.
    of_keys: tuple[str, ...]  # Which of key_center.py's results the main call takes.
    balances_bias: bool
    flags_all: bool = False  # The main call makes delta exact for every head.


def _can_balance(arrays: Shaped, name: str, options: Options) -> bool:
    """Each row of the bias's gradient must be one row of scores, or a sum of rows that see the same keys."""
    *examples, rows, columns = result_types(arrays, [name], options)[name].shape
    queries, heads = arrays["query"].shape[-3:-1]
    alike = examples == [*batch_of(arrays), heads] or not any(x in arrays for x in _HIDES_BY_EXAMPLE)
    return (rows, columns) == (queries, arrays["key"].shape[-3]) and options.mods.score is None and alike


def _unlike_biases(arrays: Shaped, wanted: Names, options: Options) -> list[str]:
    """Those with a key axis that differ among the examples or heads that a bias's gradient sums over."""
    sums = result_types(arrays, set(wanted) & set(BIAS_GRADIENTS), options).values()
    axes = {axis for x in sums for axis, size in enumerate(x.shape[:-2]) if size == 1}
    shapes = {name: arrays[name].shape for name in BIASES if name in arrays}
    return [name for name, shape in shapes.items() if shape[-1] != 1 and any(shape[i] != 1 for i in axes)]


def _are_short(*sizes: int) -> bool:
    return not any(jax.export.is_symbolic_dim(size) or size > _extension.ALWAYS_SHORT for size in sizes)


def _remedies(uses_kernels: bool, arrays: Shaped, wanted: Collection[str], options: Options) -> _Remedies:
    """The cheapest for these gradients. dV needs none."""
    needy = set(in_parts(wanted)) - {"d_value"}
    if not uses_kernels or options.ring_axis is not None:  # In a ring, no call has all of a row's keys.
        return _Remedies(bool(needy), (), False)
    biases = needy.intersection(BIAS_GRADIENTS)
    balances = bool(biases) and all(_can_balance(arrays, name, options) for name in biases)
    shift_pass = bool(needy - {"d_query", "d_key", *(biases if balances else ())})
    # With other slopes, the dS that multiplies K has no known row sum.
    centers = "d_query" in needy and options.has_unit_slope
    query, value = arrays["query"], arrays["value"]
    # A call with flags may take the short pass. That needs no remedy, and some problems get it on every GPU.
    if needy and "d_scale" not in needy and _are_short(query.shape[-3], value.shape[-3]):
        fits = query.dtype.itemsize == 2 and _are_short(query.shape[-1], value.shape[-1])
        is_certain = fits and options.forced != "sm90"
        if is_certain or shift_pass:
            return _Remedies(False, ("key_center",) * (centers and not is_certain), False, flags_all=True)
    of_keys = ("key_center",) * centers + ("key_flags",) * (bool(needy) and not shift_pass)
    return _Remedies(shift_pass, of_keys, balances and not shift_pass)


def _shift_pass(uses_kernels: bool, arrays: Named, wanted: Names, options: Options) -> tuple[Named, Named]:
    """The operand that corrects delta, and the scale's gradient if it is wanted."""
    of_scale = ("d_row_scale", "mean_by_scale") if "d_scale" in wanted else ()
    sums = ring.over_all_keys(passes.backward, uses_kernels, arrays, ("d_shift", *of_scale), options)
    error = sums["d_shift"] - row_terms.true_sums(arrays, options)
    found = {}
    if of_scale:
        found["d_scale"] = (sums["d_row_scale"] - error * sums["mean_by_scale"]).sum((-2, -1))
    return {"d_lse": arrays.get("d_lse", 0) - error}, found


def _balanced(d_bias: Array, true_sums: Array) -> Array:
    """Subtracts each row's error, which is spread like the weights. The entries' sizes stand in for those."""
    summed = [axis for axis, size in enumerate(d_bias.shape[:-2]) if size == 1]
    error = d_bias.sum(-1, keepdims=True) - true_sums.mT[..., None].sum(summed, keepdims=True)
    total = jnp.abs(d_bias).sum(-1, keepdims=True)
    return d_bias - jnp.abs(d_bias) * (error / jnp.where(total == 0, 1, total))


def _gradients(uses_kernels: bool, arrays: Named, wanted: Names, options: Options) -> Named:
    chosen = _remedies(uses_kernels, arrays, wanted, options)
    of_keys = key_center.find(arrays, options) if chosen.of_keys else {}
    of_keys = {name: of_keys[name] for name in chosen.of_keys}
    if chosen.balances_bias and (unlike := _unlike_biases(arrays, wanted, options)):
        # Balancing moves an error among the rows of a sum, which is harmless only if they weigh like keys.
        of_keys["key_flags"] |= key_center.moves_weights(arrays, unlike, options).astype(jnp.uint8)
    if chosen.flags_all:
        *batch, _, heads, _ = arrays["key"].shape
        of_keys["key_flags"] = jnp.ones_like(arrays["key"], jnp.uint8, shape=(*batch, 1, heads, 1))
    corrected, found = _shift_pass(uses_kernels, arrays, wanted, options) if chosen.shift_pass else ({}, {})
    if rest := tuple(name for name in wanted if name not in found):
        found |= ring.over_all_keys(
            passes.backward, uses_kernels, arrays | of_keys | corrected, rest, options
        )
    if "key_center" in of_keys and row_terms.has_true_sums(arrays):
        # The kernels dropped center * rowsum(dS) from dQ. Put back the part that is not rounding error.
        query = arrays["query"]
        scale = arrays["scale"][..., None, None] if "scale" in arrays else options.scale
        by_head = jnp.repeat(of_keys["key_center"], query.shape[-2] // arrays["key"].shape[-2], -2)
        share = (scale * row_terms.true_sums(arrays, options))[..., None] * by_head.astype(jnp.float32)
        if "d_qkv" in found:
            d_query = (found["d_qkv"][..., : query.shape[-2], :].astype(jnp.float32) + share).astype(
                query.dtype
            )
            found["d_qkv"] = lax.dynamic_update_slice_in_dim(found["d_qkv"], d_query, 0, -2)
        else:
            found["d_query"] = found["d_query"].astype(jnp.float32) + share
    for name in BIAS_GRADIENTS:
        if chosen.balances_bias and name in wanted:
            found[name] = _balanced(found[name], row_terms.true_sums(arrays, options))
    return found


def _for_plain_jax(after_kernels: bool, arrays: Named, options: Options) -> Named:
    """Recomputes the LSE: weights sum to 1 only if its scores were rounded as theirs are."""
    if not after_kernels:
        return arrays
    operands = {name: x for name, x in arrays.items() if name == primal(name) and name not in _DERIVED}
    found = ring.over_all_keys(passes.forward, False, operands, _DERIVED, options)
    return arrays | {name: found[name] for name in ("lse", "lse_lo")}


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
    """Each row's mean tangent is subtracted before anything is rounded. The kernels follow it as they go, and
    plain JAX finds it in a pass of its own."""
    if passes.is_empty(arrays):
        return passes.zeros(arrays, wanted, options)
    # Beside a table's tangent, the others cost plain JAX nothing more.
    moving = {name for name in arrays if name != primal(name)}
    if uses_kernels and options.ring_axis is None and moving <= KERNEL_TANGENTS:
        return passes.tangent(True, arrays, wanted, options)
    arrays = _for_plain_jax(uses_kernels, arrays, options)

    def tangent_of(name: str, arrays: Named) -> Array:
        return ring.over_all_keys(passes.tangent, False, arrays, (name,), options)[name]

    mean = tangent_of("d_lse", arrays)
    d_output = tangent_of("d_output", arrays | {"d_shift": -mean})
    return {"d_output": row_terms.with_sink_shifted(d_output, arrays, -mean, options), "d_lse": mean}
