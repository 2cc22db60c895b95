"""The product on CUDA; cpp/ffi/product.cc receives the calls. x is `[*batch, tokens, depth]`."""

import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_fmha import _extension, _runtime, _split_call
from jax_fmha._backends import is_concrete
from jax_fmha._quantized import portable
from jax_fmha._quantized.operands import INPUTS, OUTPUTS, TOKENS, Operands, Options
from jax_fmha._split_call import common_shards, most_shards

MOST_FUSED_TOKENS = 1536


def _attributes(options: Options) -> dict[str, Any]:
    layout = options.layout
    return {
        "bits": layout.bits,
        "block_size": layout.block_size if layout.blocks > 1 or layout.skew else 0,
        "skew": layout.skew,
        "transposed": options.transposed,
        "forced": options.forced,
    }


def problem_of(operands: Operands, options: Options) -> _extension.ProductProblem:
    return _extension.ProductProblem(
        dtype=_extension.DType[operands.x.dtype.name],
        batches=math.prod(operands.batch),
        tokens=operands.tokens,
        depth=operands.x.shape[-1],
        results=options.results,
        has_table=operands.table is not None,
        has_offsets=operands.offsets is not None,
        scale_dtype=_extension.DType[operands.scales.dtype.name],
        **_attributes(options),
    )


def _padded(x: Array, multiple: int) -> Array:
    padding = -x.shape[-1] % multiple
    return jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, padding)]) if padding else x


def _splits(operands: Operands, options: Options) -> dict[Hashable, int]:
    """As finely as XLA might shard. A piece must need no padding."""
    axes, layout = options.auto_axes, options.layout
    splits: dict[Hashable, int] = {}
    for axis, size in enumerate(operands.batch):
        splits[axis] = common_shards(
            axes.for_batch if operands.codes.shape[axis] == 1 else axes.devices, size
        )
    return splits | {
        (TOKENS, 0): common_shards(axes.for_batch, operands.tokens),
        OUTPUTS: most_shards(
            axes.for_model, lambda n: layout.outputs % (16 * n) == 0 and bool(layout.shard(1, n))
        ),
        INPUTS: most_shards(
            axes.for_model, lambda n: layout.inputs % (16 * n) == 0 and bool(layout.shard(n, 1))
        ),
    }


def fused(operands: Operands, options: Options) -> Array:
    if is_concrete(operands):
        _split_call.check_batch_runs(operands.present().values(), operands.batch)
    splits, labels = _splits(operands, options), options.labels(operands)
    adds_bias = splits[options.depth_label] == 1  # Or each shard would add it.
    # The kernels copy 16 bytes at a time.
    x, weight = _padded(operands.x, 8), jax.tree.map(lambda array: _padded(array, 16), operands[1:4])
    rows = jax.tree.map(
        lambda array: array[..., None, :], (operands.table, operands.bias if adds_bias else None)
    )
    labels |= {name: (*labels[name][:-1], None, labels[name][-1]) for name in ("table", "bias")}
    # Any amount of scratch memory gives the right result.
    scratch_bytes = (
        _extension.product_scratch_bytes(problem_of(operands._replace(x=x), options))
        if is_concrete(operands)
        else 0
    )
    (y,) = _split_call.call(
        _runtime.QUANTIZED_PRODUCT,
        list(zip((x, *weight, *rows), map(labels.__getitem__, Operands._fields), strict=True)),
        [(options.result_type(operands), labels["y"])],
        scratch_bytes // math.prod(splits.values()),
        splits,
        _attributes(options),
        in_place=range(1, 5),  # The weight's arrays.
    )
    return y if adds_bias else portable.with_bias(y, operands)


def product(operands: Operands, options: Options) -> Array:
    is_empty = 0 in (*operands.x.shape, *operands.batch, options.results)
    many_tokens = (
        is_concrete(operands.x) and operands.tokens > MOST_FUSED_TOKENS * options.auto_axes.for_batch
    )
    suits_xla = operands.x.dtype == jnp.float32 or many_tokens
    return (portable.product if is_empty or (suits_xla and not options.needs_cuda) else fused)(
        operands, options
    )
