"""Runs a pass on a sharded sequence: queries stay, and keys go round the devices.

The derivatives use the whole sequence's output and LSE, so each set of keys adds its own term to them,
and nothing is kept from hop to hop.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fmha._attention.layout import Layout
from jax_fmha._attention.lse import initial_lse
from jax_fmha._attention.merge import merged_with_lse_lo
from jax_fmha._attention.operands import (
    KEY_SIDE,
    MAX_OFFSET,
    QUERY_SIDE,
    Names,
    batch_rank,
    primal,
    result_types,
)
from jax_fmha._attention.options import Options
from jax_fmha._attention.passes import Pass
from jax_fmha._core.dtypes import sum_dtype
from jax_fmha._core.sharding import Named, Shape, varying_alike


class _Ring:
    """Which rows each device works on, and which devices' keys it needs.

    Under a causal mask late rows have the most work. So, as in zigzag ring attention, a device trades the
    second half of its rows with its mirror image, and holds two pieces, one as early as the other is late.
    Arrays get two more batch dims, for the queries' pieces and the keys', so all four pairs are one call.
    """

    def __init__(self, arrays: Named, options: Options) -> None:
        self.axis, self.rank = options.ring_axis, batch_rank(arrays)
        self.sum_dtype = sum_dtype(arrays["query"].dtype)
        self.size, self.index = lax.axis_size(self.axis), lax.axis_index(self.axis)
        self.queries, self.keys = arrays["query"].shape[-3], arrays["key"].shape[-3]
        aligned = self.queries == self.keys != 0 and "query_offset" not in arrays
        self.hops = range(self.size)  # At hop h, a device has the keys of the one h before it.
        if aligned and options.window and not jax.export.is_symbolic_dim(self.keys):
            left, right = (-(-reach // self.keys) for reach in options.window)
            self.hops = min(self.hops, range(0 if options.causal else -right, left + 1), key=len)
        balances = aligned and options.causal and len(self.hops) == self.size > 1 and self.keys % 2 == 0
        self.pieces = 2 if balances else 1

    def source(self, hop: Array | int) -> Array:
        return (self.index - jnp.int32(hop)) % self.size

    def shifted(self, arrays: Named, hops: int) -> Named:
        """As one ppermute, because XLA overlaps only one with a kernel."""
        if hops % self.size == 0 or not arrays:
            return arrays
        rows = jnp.broadcast_shapes(*(x.shape[:-1] for x in arrays.values()))
        dtype = max((x.dtype for x in arrays.values()), key=lambda dtype: dtype.itemsize)
        sent = jnp.concatenate(
            [jnp.broadcast_to(x, (*rows, x.shape[-1])).astype(dtype) for x in arrays.values()], -1
        )
        received = lax.ppermute(sent, self.axis, [(i, (i + hops) % self.size) for i in range(self.size)])
        parts = lax.split(received, [x.shape[-1] for x in arrays.values()], received.ndim - 1)
        return {
            name: lax.slice(part, (0,) * x.ndim, x.shape).astype(x.dtype)
            for (name, x), part in zip(arrays.items(), parts, strict=True)
        }

    def traded(self, name: str, x: Array) -> Array:
        """It is its own inverse."""
        if self._piece_dims(name) == (1, 1):
            return x
        kept, sent = jnp.split(x, 2, self.rank)
        received = lax.ppermute(sent, self.axis, [(i, self.size - 1 - i) for i in range(self.size)])
        return jnp.concatenate([kept, received], self.rank)

    def _piece_dims(self, name: str) -> tuple[int, int]:
        down, across = (self.pieces if primal(name) in side else 1 for side in (QUERY_SIDE, KEY_SIDE))
        return down, across

    def shape_in_pieces(self, name: str, shape: Shape) -> Shape:
        own = list(shape[self.rank :])
        if primal(name) in QUERY_SIDE + KEY_SIDE:
            own[0] //= self.pieces
        return *shape[: self.rank], *self._piece_dims(name), *own

    def in_pieces(self, name: str, x: Array) -> Array:
        return self.traded(name, x).reshape(self.shape_in_pieces(name, x.shape))

    def summed(self, name: str, x: Array) -> Array:
        """Over the other side's pieces."""
        axes = [self.rank + i for i, size in enumerate(self._piece_dims(name)) if size == 1]
        return x.sum(axes, self.sum_dtype, keepdims=True)

    def bounds(self, arrays: Named, hop: Array | int) -> Named:
        """The offset, the lengths and the origins of each pair of pieces, which say where it lies in the
        whole."""

        def starts(device: Array, rows: int, name: str) -> Array:
            firsts = [device * rows, (self.size - 1 - device) * rows + rows // 2][: self.pieces]
            return jnp.stack(firsts).reshape((1,) * self.rank + self._piece_dims(name))

        first_query = starts(self.index, self.queries, "query")
        first_key = starts(self.source(hop), self.keys, "key")
        offset = arrays["query_offset"].clip(-MAX_OFFSET, MAX_OFFSET) if "query_offset" in arrays else 0
        found = {"query_offset": offset + first_query - first_key}
        if "query_lengths" in arrays:  # These count from the device's own first row.
            found["query_lengths"] = arrays["query_lengths"] + self.index * self.queries - first_query
        if "key_lengths" in arrays:
            found["key_lengths"] = arrays["key_lengths"].clip(0) - first_key
        if "origins" in arrays:
            found["origins"] = (
                arrays["origins"] + jnp.stack([0 * first_key, 0 * first_key, first_key], -1)[..., None, :]
            )
        return found


def _by_side(arrays: Named) -> tuple[Named, Named]:
    """Those that stay, and those that travel."""
    travelling = {name: x for name, x in arrays.items() if primal(name) in KEY_SIDE}
    return {name: x for name, x in arrays.items() if name not in travelling}, travelling


def over_all_keys(compute: Pass, uses_kernels: bool, arrays: Named, wanted: Names, options: Options) -> Named:
    """Runs the pass once, or round the ring if there is one."""
    if options.ring_axis is None:
        return compute(uses_kernels, arrays, wanted, options)
    ring, types = _Ring(arrays, options), result_types(arrays, wanted, options)
    arrays = varying_alike(arrays, ring.index)
    totals = {
        name: jnp.zeros(ring.shape_in_pieces(name, x.shape), ring.sum_dtype) for name, x in types.items()
    }
    if "lse" in wanted:
        totals["lse"] = ring.in_pieces("lse", varying_alike(initial_lse(types["lse"].shape, arrays), arrays))
    if "max_score" in wanted:
        totals["max_score"] = jnp.full_like(totals["max_score"], -jnp.inf)
    totals = varying_alike(totals, arrays)
    staying, keys = _by_side({name: ring.in_pieces(name, x) for name, x in arrays.items() if name != "sinks"})
    # A table's gradient is summed over the dims of the pieces, which come after the others.
    in_pieces = dataclasses.replace(options, table_sums=(*(axis - 2 for axis in options.table_sums), -3, -2))
    in_pieces = dataclasses.replace(in_pieces, layout=Layout())  # The pieces are copies, in a pass's order.
    ids = lax.all_gather(keys.pop("key_segments"), ring.axis) if "key_segments" in keys else None

    def visit(hop: Array | int, keys: Named, totals: Named, passes_keys: bool = True) -> tuple[Named, Named]:
        # The keys' gradients follow them a hop late, so that no transfer waits for this hop's kernel.
        own, following = _by_side(totals)
        arriving = ring.shifted((keys if passes_keys else {}) | following, 1)
        totals = own | {name: arriving.pop(name) for name in following}
        present = keys if ids is None else keys | {"key_segments": ids[ring.source(hop)]}
        found = compute(
            uses_kernels, varying_alike(staying | present | ring.bounds(staying, hop)), wanted, in_pieces
        )
        if "lse" not in wanted:
            return arriving, {name: x + ring.summed(name, found[name]) for name, x in totals.items()}
        parts = {name: [totals[name], *jnp.split(found[name], ring.pieces, ring.rank + 1)] for name in wanted}
        tops = {"max_score": jnp.stack(parts.pop("max_score")).max(0)} if "max_score" in wanted else {}
        return arriving, dict(zip(parts, merged_with_lse_lo(*parts.values()), strict=True)) | tops

    first, last = ring.hops[0], ring.hops[-1]
    keys, totals = lax.fori_loop(
        first, last, lambda hop, carry: visit(hop, *carry), (ring.shifted(keys, first), totals)
    )
    _, totals = visit(last, keys, totals, passes_keys=False)
    own, following = _by_side({name: x.astype(types[name].dtype) for name, x in totals.items()})
    return {
        name: ring.traded(name, x.reshape(types[name].shape))
        for name, x in (own | ring.shifted(following, -last)).items()
    }
