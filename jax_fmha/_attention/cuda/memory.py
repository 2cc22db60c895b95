"""The sizes of the kernels' buffers, which XLA fixes before it knows the device or a shard's shape."""

import math

import jax
import jax.numpy as jnp

from jax_fmha import _extension
from jax_fmha._attention.cuda.problem import Shaped, problem_of
from jax_fmha._attention.operands import batch_of, key_count, labels_of
from jax_fmha._attention.options import Options
from jax_fmha._core.backends import is_concrete
from jax_fmha._core.custom_call import Splits

_HEADER_BYTES = 512
_TABLE_GRADIENT_VALUES, _MOST_TABLE_COPIES = 2**17, 128


def _piece(arrays: Shaped, splits: Splits) -> Shaped:
    """A shard is a number of these, and needs no more memory than they would."""
    labels = labels_of(arrays, ())

    def shape(name: str) -> list[int]:
        sizes = zip(arrays[name].shape, labels[name], strict=True)
        return [1 if size == 1 else size // splits.get(label, 1) for size, label in sizes]

    return {name: jax.ShapeDtypeStruct(shape(name), x.dtype) for name, x in arrays.items()}


def _most_survey_bytes(arrays: Shaped, options: Options) -> int:
    """With the header."""
    total = _HEADER_BYTES
    if "mask" in arrays or "query_segments" in arrays or options.mods.mask:
        heads = arrays["mask"].shape[-3] if "mask" in arrays else 1
        by_head = options.mods.mask and options.mods.mask.reads(["head"])
        lists = math.prod(batch_of(arrays)) * (arrays["query"].shape[-2] if by_head else heads)
        longest = arrays["query"].shape[-3] + key_count(arrays, options.page_size)
        total += lists * (longest // 64 + 1) * 516 * 4
    if "mask" in arrays:
        *matrices, rows, columns = arrays["mask"].shape
        total += math.prod(matrices) * (rows // 128 + 1) * (columns // 128 + 1) * 128 * 128 // 8
    return total


def most_forward_bytes(arrays: Shaped, options: Options) -> int:
    """A bound on what the planner asks for, in arithmetic that symbolic sizes can do."""
    queries = arrays["query"].shape[-3]
    may_be_short = jax.export.is_symbolic_dim(queries) or queries <= _extension.MOST_SHORT_QUERIES
    return _most_survey_bytes(arrays, options) + may_be_short * _extension.MOST_SPLIT_BYTES


def most_backward_bytes(arrays: Shaped, options: Options) -> int:
    queries, heads, head_dim = arrays["query"].shape[-3:]
    may_sum = arrays["query"].dtype != jnp.float32 and head_dim <= 256
    row_bytes = 9 + may_sum * -(-head_dim // 64) * 64 * 4
    return (
        _most_survey_bytes(arrays, options)
        + math.prod(batch_of(arrays)) * heads * (queries + 160) * row_bytes
    )


def forward_scratch_bytes(arrays: Shaped, splits: Splits, options: Options) -> int:
    piece = _piece(arrays, splits)
    if not is_concrete(piece):
        return most_forward_bytes(piece, options)
    return _extension.forward_scratch_bytes(problem_of(piece, options))


def backward_scratch_bytes(arrays: Shaped, splits: Splits, options: Options) -> int:
    piece = _piece(arrays, splits)
    if not is_concrete(piece):
        return most_backward_bytes(piece, options)
    return _extension.backward_buffers(problem_of(piece, options)).scratch_bytes


def table_copies(size: int) -> int:
    """Of a table's gradient, for blocks to add to: a power of two."""
    if jax.export.is_symbolic_dim(size):
        return 1
    return min(2 ** (_TABLE_GRADIENT_VALUES // size).bit_length(), _MOST_TABLE_COPIES)


def gradient_parts(arrays: Shaped, options: Options) -> int:
    """How many blocks share a tile of keys. Any number gives the right result."""
    if not is_concrete(arrays):
        return 1
    return _extension.backward_buffers(problem_of(arrays, options, devices=options.auto_axes.devices)).parts
