"""Which queries and keys are not hidden throughout. The others may hold anything, so they must not decide how
cpp/attention/auxiliary/round_to_int8.h rounds."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jax_fmha._attention.operands import MAX_OFFSET, batch_of, biases_in, window_of
from jax_fmha._attention.options import Options
from jax_fmha._core.sharding import Named

_HIDING_BIAS = -(2.0**29)  # Float32 keeps nothing of a score beside it.


def _of_examples(x: Array | int) -> Array | int:
    return x[..., None, None] if isinstance(x, Array) else x


def _band(arrays: Named, options: Options) -> list[Array]:
    """Conditions on the keys, from the first and the last query's position."""
    queries, keys = arrays["query"].shape[-3], arrays["key"].shape[-3]
    reaches_all = not jax.export.is_symbolic_dim(queries - keys) and queries - keys >= 0
    if reaches_all and not arrays.keys() & {"query_offset", "query_lengths"}:
        return []
    past_first = jax.lax.broadcasted_iota(
        jnp.int32, (*(1,) * (arrays["key"].ndim - 2), keys), arrays["key"].ndim - 2
    )
    if "query_offset" in arrays:
        past_first -= _of_examples(arrays["query_offset"].clip(-MAX_OFFSET, MAX_OFFSET))
    length = _of_examples(arrays["query_lengths"].clip(0, queries)) if "query_lengths" in arrays else queries
    past_last, conditions = past_first - (length - 1), []
    if options.causal:
        conditions.append(past_last <= 0)
    if options.window is not None:
        left, right = map(_of_examples, window_of(arrays, options))
        conditions += [-left <= past_first, past_last <= right]
    return conditions


def counts(arrays: Named, options: Options) -> Named:
    """The operands `used_queries` and `used_keys`, where lengths alone do not tell. Each mask is judged by
    itself, and `mask_mod` not at all, so a hidden row may count but a visible one always does."""
    heads = arrays["key"].shape[-2]
    conditions: dict[str, list[Array]] = {"used_queries": [], "used_keys": _band(arrays, options)}
    masks, biases = [arrays["mask"]] if "mask" in arrays else [], biases_in(arrays)
    if len(biases) == 1 and options.mods.score is None and not options.softcap:
        masks.append(~(biases[0].astype(jnp.float32) <= _HIDING_BIAS))
    for mask in masks:
        grouped = mask.reshape(*mask.shape[:-3], min(heads, mask.shape[-3]), -1, *mask.shape[-2:])
        conditions["used_queries"].append(grouped.any((-3, -1)))
        conditions["used_keys"].append(grouped.any((-3, -2)))
    if "query_segments" in arrays:
        conditions["used_queries"].append(arrays["query_segments"][..., None, :] >= 0)
        conditions["used_keys"].append(arrays["key_segments"][..., None, :] >= 0)

    def counted(conditions: list[Array], rows: int) -> Array:
        used = functools.reduce(jnp.logical_and, conditions)
        sums = jnp.broadcast_to(used, (*used.shape[:-1], rows)).cumsum(-1, jnp.int32)
        return jnp.broadcast_to(sums, (*batch_of(arrays), heads, rows))

    sides = zip(conditions.items(), (arrays["query"], arrays["key"]), strict=True)
    return {name: counted(some, x.shape[-3]) for (name, some), x in sides if some}
