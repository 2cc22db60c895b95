"""Rearranges a file's codes and scales into a weight's arrays, on the host and one slab at a time."""

import itertools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jax_fmha._quantized.io.tensor import Tensor
from jax_fmha._quantized.layout import Layout
from jax_fmha._quantized.weight import QuantizedWeight, make_weight

Arrays = dict[str, np.ndarray]

# A slab stays in the CPU's cache, and its temporaries take up to six times its size. So there are eight
# slabs or more for each thread.
_MIN_SLAB_BYTES, _MAX_SLAB_BYTES = 2**16, 2**19
_MIN_SLABS, _SLABS_PER_THREAD, _MAX_THREADS = 16, 8, 8


def _slabs(count: int, nbytes: int) -> list[slice]:
    """Cuts `count` rows of `nbytes` in all, at even rows."""
    slab_bytes = min(max(nbytes // _MIN_SLABS, _MIN_SLAB_BYTES), _MAX_SLAB_BYTES)
    step = 2 * max(slab_bytes * count // (2 * nbytes), 1)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def _for_each(work: Callable[[Any], None], slabs: Sequence[Any]) -> None:
    """The first slab runs alone, so it may allocate what all fill."""
    work(slabs[0])
    threads = min(len(slabs) // _SLABS_PER_THREAD, os.cpu_count() or 1, _MAX_THREADS)
    with ThreadPoolExecutor(max(threads, 1)) as pool:
        list(pool.map(work, slabs[1:]))


def by_outputs(
    tensor: Tensor, stack: tuple[int, ...], layout: Layout, convert: Callable[[np.ndarray], Arrays]
) -> Arrays:
    """From a tensor `[*stack, out, ...]`. `convert` gets bytes with a column for each of some outputs, and
    gives those columns of the weight's arrays."""
    count, outputs = math.prod(stack), layout.outputs
    rows, arrays = tensor.as_rows(count * outputs), Arrays()

    def fill(place: tuple[int, slice]) -> None:
        i, slab = place
        data = rows.rows(i * outputs + slab.start, i * outputs + slab.stop).read()
        for field, x in convert(np.ascontiguousarray(data.T)).items():
            if field not in arrays:
                arrays[field] = np.zeros((count, len(x), layout.width), x.dtype)
            arrays[field][i, :, slab] = x

    _for_each(fill, list(itertools.product(range(count), _slabs(outputs, tensor.nbytes // count))))
    return {field: x.reshape(*stack, *x.shape[1:]) for field, x in arrays.items()}


def by_inputs(tensor: Tensor, layout: Layout, convert: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """From a tensor whose rows divide the inputs. `convert` gets some as bytes, and gives the codes' rows."""
    count = tensor.shape[0]
    rows, codes = tensor.as_rows(count), np.zeros((layout.rows, layout.width), np.uint8)

    def fill(slab: slice) -> None:
        x = convert(rows.rows(slab.start, slab.stop).read())
        first = slab.start * (layout.inputs // count) * layout.bits // 8
        codes[first : first + len(x), : layout.outputs] = x

    _for_each(fill, _slabs(count, tensor.nbytes))
    return codes


def padded(x: np.ndarray, layout: Layout) -> np.ndarray:
    """`[..., out]` with zeros up to the layout's width."""
    whole = np.zeros((*x.shape[:-1], layout.width), x.dtype)
    whole[..., : layout.outputs] = x
    return whole


def packed(codes: np.ndarray) -> np.ndarray:
    """4-bit codes `[inputs, columns]` as bytes, like `layout.pack`."""
    pairs = codes[0::2] * 16  # NumPy shifts bytes to the left ten times as slowly.
    pairs[: len(codes) // 2] |= codes[1::2]
    return pairs


def high_first(pairs: np.ndarray, bits: int) -> np.ndarray:
    """Other libraries put the first of two 4-bit codes in the low nibble."""
    return pairs * 16 | pairs >> 4 if bits == 4 else pairs


def fields(data: np.ndarray, bits: int) -> np.ndarray:
    """The unsigned fields of integers `[..., n]`, lowest bits first, along the last axis."""
    data = np.ascontiguousarray(data).view(np.uint8)
    return np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], -1) if bits == 4 else data


def _reorder(codes: np.ndarray, order: np.ndarray, bits: int) -> None:
    rows = order if bits == 8 else order // 2 + order % 2 * len(codes)

    def reorder(columns: slice) -> None:
        x = np.ascontiguousarray(codes[:, columns])
        codes[:, columns] = x[rows] if bits == 8 else packed(np.concatenate([x >> 4, x & 15])[rows])

    _for_each(reorder, _slabs(codes.shape[1], codes.nbytes))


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


def keep_order(arrays: Arrays, layout: Layout) -> None:
    """For every layer of an act-order model, even one that is in order, so that they can be stacked."""
    if layout.blocks > 1:
        arrays.setdefault("input_order", np.arange(layout.inputs, dtype=np.int32))


def on_device(
    layout: Layout, format: str, arrays: Mapping[str, Any], dtype: Any = np.float32
) -> QuantizedWeight:
    # It waits, so that the host's copies do not pile up behind slow transfers.
    placed = jax.block_until_ready(jax.device_put(arrays))
    return make_weight(layout, format, np.dtype(dtype), **placed)
