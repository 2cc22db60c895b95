"""`table[offsets]`, with a transpose that can be deterministic. XLA's scatter-add uses atomics on a GPU."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_fmha._core.sharding import varying_alike

_take_p = Primitive("jax_fmha_take")


def take(table: Array, offsets: Array, in_order: bool) -> Array:
    """`table` is 1-D, and must not be vmapped."""
    return _take_p.bind(*varying_alike((table, offsets)), in_order=in_order)


def _sums_in_order(size: int, offsets: Array, terms: Array) -> tuple[Array, Array]:
    """A segmented sum: each offset once, with its terms' sum. Other entries get the offset `size`."""
    offsets, terms = lax.sort_key_val(offsets, terms)
    indices = jnp.arange(offsets.size, dtype=jnp.int32)

    def double(level: Array, sums: Array) -> Array:
        shift = jnp.int32(1) << jnp.asarray(level, jnp.int32)
        joins = (indices >= shift) & (jnp.roll(offsets, shift) == offsets)
        return sums + jnp.where(joins, jnp.roll(sums, shift), 0)

    levels = 31 if jax.export.is_symbolic_dim(offsets.size) else offsets.size.bit_length()
    is_last = (offsets != jnp.roll(offsets, -1)) | (indices == offsets.size - 1)
    return jnp.where(is_last, offsets, size), lax.fori_loop(0, levels, double, terms)


def _transpose(terms: Any, table: Any, offsets: Array, *, in_order: bool) -> tuple[Array, None]:
    terms, size = ad.instantiate_zeros(terms), table.aval.size
    if in_order:
        offsets, terms = _sums_in_order(size, offsets.ravel(), terms.ravel())
    return jnp.zeros_like(terms, shape=size).at[offsets].add(terms, mode="drop"), None


def _batch(operands: Sequence[Array], axes: Sequence[Any], **params: Any) -> tuple[Array, int]:
    assert axes[0] is None
    return _take_p.bind(*operands, **params), axes[1]


def _read(table: Array, offsets: Array, **_: Any) -> Array:
    return table[offsets]


_take_p.def_impl(_read)
_take_p.def_abstract_eval(lambda table, offsets, **_: offsets.update(dtype=table.dtype, weak_type=False))
mlir.register_lowering(_take_p, mlir.lower_fun(_read, multiple_results=False))
batching.primitive_batchers[_take_p] = _batch
ad.defjvp(_take_p, lambda tangent, _, offsets, **params: _take_p.bind(tangent, offsets, **params), None)
ad.primitive_transposes[_take_p] = _transpose
