"""Rearranges a file's codes and scales into a weight's arrays, on the host and one slab at a time."""

import math
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jax_fmha._quantized.io.tensor import Tensor
from jax_fmha._quantized.layout import Layout
from jax_fmha._quantized.weight import QuantizedWeight, make_weight

Arrays = dict[str, np.ndarray]

# A slab's temporaries are a small part of the weight, and stay in the CPU's cache.
_MIN_SLABS = 16
_MIN_SLAB_BYTES, _MAX_SLAB_BYTES = 2**16, 2**20


def _slabs(count: int, nbytes: int) -> Iterator[tuple[int, int]]:
    """Cuts `count` rows of `nbytes` in all, at even rows."""
    slab_bytes = min(max(nbytes // _MIN_SLABS, _MIN_SLAB_BYTES), _MAX_SLAB_BYTES)
    step = 2 * max(slab_bytes * count // (2 * nbytes), 1)
    return ((start, min(start + step, count)) for start in range(0, count, step))


def by_outputs(
    tensor: Tensor, stack: tuple[int, ...], layout: Layout, convert: Callable[[np.ndarray], Arrays]
) -> Arrays:
    """From a tensor `[*stack, out, ...]`. `convert` gets bytes with a column for each of some outputs, and
    gives those columns of the weight's arrays."""
    count, outputs = math.prod(stack), layout.outputs
    rows, arrays = tensor.as_rows(count * outputs), Arrays()
    for i in range(count):
        for start, stop in _slabs(outputs, tensor.nbytes // count):
            slab = rows.rows(i * outputs + start, i * outputs + stop).read()
            for field, x in convert(np.ascontiguousarray(slab.T)).items():
                if field not in arrays:
                    arrays[field] = np.zeros((count, len(x), layout.width), x.dtype)
                arrays[field][i, :, start:stop] = x
    return {field: x.reshape(*stack, *x.shape[1:]) for field, x in arrays.items()}


def by_inputs(tensor: Tensor, layout: Layout, convert: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """From a tensor `[in, ...]`. `convert` gets some of its rows as bytes, and gives those of the codes."""
    rows, codes, row = tensor.as_rows(tensor.shape[0]), np.zeros((layout.rows, layout.width), np.uint8), 0
    for start, stop in _slabs(tensor.shape[0], tensor.nbytes):
        slab = convert(rows.rows(start, stop).read())
        codes[row : row + len(slab), : layout.outputs] = slab
        row += len(slab)
    return codes


def padded(x: np.ndarray, layout: Layout) -> np.ndarray:
    """`[..., out]` with zeros up to the layout's width."""
    whole = np.zeros((*x.shape[:-1], layout.width), x.dtype)
    whole[..., : layout.outputs] = x
    return whole


def packed(codes: np.ndarray) -> np.ndarray:
    """4-bit codes `[inputs, columns]` as bytes, like `layout.pack`."""
    pairs = codes[0::2] << 4
    pairs[: len(codes) // 2] |= codes[1::2]
    return pairs


def high_first(pairs: np.ndarray, bits: int) -> np.ndarray:
    """Other libraries put the first of two 4-bit codes in the low nibble."""
    return pairs << 4 | pairs >> 4 if bits == 4 else pairs


def fields(data: np.ndarray, bits: int) -> np.ndarray:
    """The unsigned fields of integers `[..., n]`, lowest bits first, along the last axis."""
    data = np.ascontiguousarray(data).view(np.uint8)
    return np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], -1) if bits == 4 else data


def _reorder(codes: np.ndarray, order: np.ndarray, bits: int) -> None:
    for start, stop in _slabs(codes.shape[1], codes.nbytes):
        slab = codes[:, start:stop]
        if bits == 8:
            slab[:] = slab[order]
        else:
            slab[:] = packed(np.concatenate([slab >> 4, slab & 15])[order // 2 + order % 2 * len(slab)])


def sort_by_group(arrays: Arrays, g_idx: Tensor, layout: Layout) -> None:
    """Act-order scatters a group's inputs. This brings their codes together, and records the order."""
    groups = g_idx.read()
    order = np.argsort(groups, kind="stable").astype(np.int32)
    in_order = np.arange(layout.inputs)
    if not np.array_equal(groups[order], in_order // layout.block_size):
        raise g_idx.error(
            f"must put {layout.block_size} inputs in each group from 0 to {layout.blocks - 1}, but has "
            f"{len(np.unique(groups))} groups from {groups.min()} to {groups.max()}, the first with "
            f"{np.sum(groups == groups.min())}; check the config's group_size, or download the file again"
        )
    if not np.array_equal(order, in_order):
        _reorder(arrays["codes"], order, layout.bits)
        arrays["input_order"] = order


def on_device(layout: Layout, format: str, arrays: Arrays) -> QuantizedWeight:
    # It waits, so that the host's copies do not pile up behind slow transfers.
    placed = jax.block_until_ready(jax.device_put(arrays))
    return make_weight(layout, format, np.dtype(np.float32), **placed)
