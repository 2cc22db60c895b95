"""The quantized matmuls over Explicit mesh axes: each device takes its rows of x and its shard of w."""

import dataclasses

import jax
from jax import Array
from jax.core import ShapedArray

from jax_fmha._core.sharding import Named, Placement, spec_of
from jax_fmha._quantized.layout import Layout
from jax_fmha._quantized.matmul.groups import with_starts
from jax_fmha._quantized.matmul.operands import INPUTS, OUTPUTS, Matmul, Operands, Options
from jax_fmha._quantized.matmul.portable import with_bias


def placement_of(avals: Operands, options: Options) -> tuple[Placement, Layout]:
    """Also gives the layout of a device's shard of the weight."""

    def whole_rows(aval: ShapedArray) -> ShapedArray:
        return aval.update(sharding=aval.sharding.update(spec=jax.P(*spec_of(aval)[: aval.ndim - 1])))

    # Resharding x or the bias is cheaper than resharding the weight, so the weight decides K and N.
    deciding = avals._replace(x=whole_rows(avals.x), bias=jax.tree.map(whole_rows, avals.bias))
    placement = Placement(deciding.present(), options.labels(avals))
    return placement, options.layout.checked_shard("w", placement.shards(INPUTS), placement.shards(OUTPUTS))


def on_each_shard(function: Matmul, operands: Operands, options: Options) -> Array:
    placement, layout = placement_of(jax.tree.map(jax.typeof, operands), options)

    def local(arrays: Named) -> Named:
        shard = Operands(*map(arrays.get, Operands._fields))
        return {"y": function(shard, dataclasses.replace(options, layout=layout))}

    if operands.is_ragged and placement.shards(len(operands.batch) - 1) > 1:
        operands = with_starts(operands)
    is_split_k = placement.shards(options.k_label) > 1
    given = operands._replace(bias=None) if is_split_k else operands
    y = placement.on_each_shard(local, given.present(), {"y": options.result_type(operands)})["y"]
    return with_bias(y, operands) if is_split_k else y
