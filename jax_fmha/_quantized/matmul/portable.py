"""The quantized matmuls in plain JAX. x is `[*batch, M, K]`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fmha._core.auto_axes import AutoAxes, by_shards, common_shards
from jax_fmha._core.backends import is_concrete
from jax_fmha._core.dtypes import sum_dtype
from jax_fmha._core.sharding import sharded_like, varying_alike
from jax_fmha._quantized.formats.decode import decode
from jax_fmha._quantized.matmul import groups
from jax_fmha._quantized.matmul.operands import Matmul, Operands, Options

# Up to here, x and y are small beside a decoded weight.
_MAX_M_FOR_SLABS = 256
_SLABS = 16
_MIN_SLAB_WIDTH = 16
_MIN_TILE_ROWS = 16


def _decoded(operands: Operands, options: Options, first: int | Array, width: int) -> Array:
    """`width` outputs of the weight, in x's dtype."""
    slab = jax.tree.map(
        lambda x: lax.dynamic_slice_in_dim(x, first, width, axis=-1), operands.weight._replace(table=None)
    )
    return decode(slab._replace(table=operands.table), options.format, options.layout, first).astype(
        operands.x.dtype
    )


def _multiply(x: Array, weight: Array, options: Options, dtype: jnp.dtype | None) -> Array:
    weight = weight.mT if options.transposed else weight
    return jnp.matmul(x, weight, precision=options.precision, preferred_element_type=dtype)


def with_bias(acc: Array, operands: Operands) -> Array:
    if operands.bias is not None:
        if operands.is_ragged:
            for_each_row = functools.partial(groups.for_each_row, m=operands.m)
            bias = sharded_like(acc, for_each_row, operands.bias, operands.group_sizes)
        else:
            bias = jnp.expand_dims(operands.bias, range(operands.bias.ndim - 1, acc.ndim - 1))
        dtype = sum_dtype(operands.x.dtype)
        acc = acc.astype(dtype) + bias.astype(dtype)
    return acc.astype(operands.x.dtype)


def _rows_in_pairs(weight: Array) -> Array:
    """An identity that makes each of XLA's threads decode two rows, which share a scale or even a byte."""
    return jnp.concatenate([weight[..., ::2, :], weight[..., 1::2, :]], -1).reshape(weight.shape)


def decoded_at_once(operands: Operands, options: Options) -> Array:
    """With a large M, a decoded copy costs little beside XLA's own matmul."""
    # Tied to x, the decoding is neither hoisted nor shared between the forward and backward passes.
    operands = lax.optimization_barrier(operands)
    layout = options.layout
    weight = _decoded(operands, options, 0, layout.outputs)
    if layout.inputs % 2 == 0 and options.auto_axes.devices == 1:  # It would mix the shards of the outputs.
        weight = _rows_in_pairs(weight)
    # Fused into the matmul, the decoding would be repeated for each tile of M.
    weight = lax.optimization_barrier(weight)
    # XLA accumulates in float32 whatever the result's dtype, and asking for that dtype would cost a pass.
    acc_dtype = None if operands.bias is None else sum_dtype(operands.x.dtype)
    return with_bias(_multiply(operands.x, weight, options, acc_dtype), operands)


def _slab_by_slab(operands: Operands, options: Options) -> Array:
    outputs, dtype = options.layout.outputs, sum_dtype(operands.x.dtype)
    width = min(outputs, max(-(-outputs // _SLABS), _MIN_SLAB_WIDTH))

    def add_slab(slab: Array, acc: Array) -> Array:
        first = jnp.minimum(slab * width, outputs - width)  # The last may overlap the one before.
        weight = _decoded(operands, options, first, width)
        if not options.transposed:
            part = jnp.broadcast_to(_multiply(operands.x, weight, options, dtype), (*acc.shape[:-1], width))
            return lax.dynamic_update_slice_in_dim(acc, part, first, axis=-1)
        is_new = (
            lax.broadcasted_iota(first.dtype, (*[1] * (acc.ndim - 1), width), acc.ndim - 1)
            >= slab * width - first
        )
        x = lax.dynamic_slice_in_dim(operands.x, first, width, axis=-1)
        return acc + _multiply(jnp.where(is_new, x, 0), jnp.where(is_new, weight, 0), options, dtype)

    zeros = jnp.zeros_like(operands.x, dtype, options.result_type(operands).shape)
    return with_bias(lax.fori_loop(0, -(-outputs // width), add_slab, zeros), operands)


def _tile_by_tile(multiply: Matmul, operands: Operands, options: Options) -> Array:
    """A ragged matmul with no other batch dim: cuts each group into tiles of rows, and multiplies each."""
    x, m, sizes = operands.x[0], operands.m, operands.group_sizes
    (count,) = operands.batch
    tile_rows = min(max(-(-m // count), _MIN_TILE_ROWS), m) if is_concrete(x) else _MIN_TILE_ROWS
    starts = groups.with_starts(operands).group_starts
    ends = starts + jnp.clip(sizes, 0, m - starts)
    tiles = -(-(ends - starts) // tile_rows)
    first_tiles = jnp.cumsum(tiles, dtype=np.int32) - tiles
    stacks = operands._replace(x=None, group_sizes=None, group_starts=None)

    def multiply_tile(tile: Array) -> Array:
        group = (tile >= first_tiles).sum(dtype=np.int32) - 1
        rows = starts[group] + (tile - first_tiles[group]) * tile_rows + jnp.arange(tile_rows, dtype=np.int32)
        own_x = jnp.where((rows < ends[group])[:, None], x.at[rows].get(mode="clip"), 0)
        own = jax.tree.map(lambda stack: lax.dynamic_index_in_dim(stack, group, keepdims=False), stacks)
        return multiply(own._replace(x=own_x), options)

    def skip(_: Array) -> Array:
        return jnp.zeros_like(x, shape=(tile_rows, options.n))

    most_tiles, used = jax.core.min_dim(count, m) + m // tile_rows, tiles.sum(dtype=np.int32)
    # Under shard_map, JAX can only vmap a `cond` whose operands vary as its predicate does.
    all_tiles = varying_alike(jnp.arange(most_tiles, dtype=np.int32), used)
    # Without the checkpoint, the gradient of the scales would keep a decoded weight for each tile.
    parts = lax.map(jax.checkpoint(lambda tile: lax.cond(tile < used, multiply_tile, skip, tile)), all_tiles)
    rows = jnp.arange(m, dtype=np.int32)
    group = jnp.minimum((rows[:, None] >= ends[None, :]).sum(-1, np.int32), count - 1)
    y = (
        parts.reshape(-1, options.n)
        .at[first_tiles[group] * tile_rows + rows - starts[group]]
        .get(mode="clip")
    )
    return jnp.where(((starts[0] <= rows) & (rows < ends[-1]))[:, None], y, 0)[None]


def by_groups(multiply: Matmul, operands: Operands, options: Options) -> Array:
    """A ragged matmul, from one that takes a single weight."""
    if 0 in (*operands.batch, operands.m, options.n):
        return jnp.zeros_like(operands.x, shape=options.result_type(operands).shape)
    if len(operands.batch) == 1:
        return _tile_by_tile(multiply, operands, options)
    size = operands.batch[0]
    axes = jax.tree.map(lambda x: 0 if x.shape[0] == size else None, operands)
    mapped = jax.tree.map(lambda x: x if x.shape[0] == size else x[0], operands)
    return jax.vmap(lambda one: by_groups(multiply, one, options), (axes,))(mapped)


def _by_shards_of_groups(operands: Operands, options: Options) -> Array:
    """To index a stack that Auto axes shard, XLA would gather it. So its shards become a batch dim."""
    axis, count = len(operands.batch) - 1, operands.batch[-1]

    def shards(axes: AutoAxes) -> int:
        return common_shards(axes.shards(axis), count) if operands.codes.size else 1

    def run(axes: AutoAxes) -> Array:
        if shards(axes) == 1:
            return by_groups(decoded_at_once, operands, options)

        def split(x: Array) -> Array:
            sizes = (shards(axes), count // shards(axes)) if x.shape[axis] == count else (1, 1)
            return x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])

        parts = jax.tree.map(split, groups.with_starts(operands))
        return by_groups(decoded_at_once, parts, options).sum(axis)

    codes = operands.codes, options.labels(operands)["codes"]
    return by_shards(options.auto_axes, [axis], [codes], shards, run)


def matmul(operands: Operands, options: Options) -> Array:
    if operands.is_ragged:
        return _by_shards_of_groups(operands, options)
    # To take a slab of a sharded weight, XLA would gather it.
    in_slabs = options.auto_axes.devices == 1 and is_concrete(operands) and operands.m <= _MAX_M_FOR_SLABS
    if in_slabs and operands.x.size and options.n:
        return _slab_by_slab(operands, options)
    return decoded_at_once(operands, options)
