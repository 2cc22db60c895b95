"""Quantization: from floats to codes and block scales."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_fmha._core.eager import one_program
from jax_fmha._core.sharding import sharded_like
from jax_fmha._quantized import checks
from jax_fmha._quantized.formats import minifloat
from jax_fmha._quantized.formats.decode import as_floats, for_each_input
from jax_fmha._quantized.formats.named import BITS_OF_TABLE_SIZE, FORMATS, OWN_TABLE, Format, format_of
from jax_fmha._quantized.layout import MIN_BLOCK_SIZE, Layout, pack
from jax_fmha._quantized.weight import QuantizedWeight, make_weight

FormatLike = str | ArrayLike | Sequence[float]
BlockSize = int | Literal["auto"] | None
State = TypeVar("State")

_USUAL_BLOCK_SIZE = 64

# Encoding one slab of outputs at a time bounds the float32 temporaries, whatever XLA fuses.
_MAX_SLABS = 64
_MIN_SLAB_VALUES = 2**16


class _Encoded(NamedTuple):
    codes: Array
    scales: Array
    offsets: Array | None = None


def _block_ranges(values: Array, layout: Layout) -> tuple[Array, Array]:
    """The least and the greatest value of each block; NaN for a block with a value that is not finite."""
    *stack, _, columns = values.shape
    padding = layout.blocks * layout.block_size - layout.inputs
    blocks = jnp.pad(values, [*[(0, 0)] * len(stack), (0, padding), (0, 0)], mode="edge")
    blocks = blocks.reshape(*stack, layout.blocks, layout.block_size, columns)
    finite = jnp.isfinite(blocks).all(-2)
    return jnp.where(finite, blocks.min(-2), np.nan), jnp.where(finite, blocks.max(-2), np.nan)


def _quotient(a: Array, b: Array | float) -> Array:
    """`a / b`, exact if the quotient has a short mantissa. XLA's division can be off by an ulp."""
    rough = a / b
    short = lax.reduce_precision(rough, exponent_bits=8, mantissa_bits=10)
    return jnp.where(short * b == a, short, rough)


def _block_peaks(values: Array, layout: Layout) -> Array:
    low, high = _block_ranges(values, layout)
    return jnp.maximum(jnp.abs(low), jnp.abs(high))


def _rounded_up(x: Array, dtype: np.dtype) -> Array:
    # Without the barrier XLA may drop the rounding, since the value is widened again.
    near = lax.optimization_barrier(x.astype(dtype))
    return jnp.where(near.astype(x.dtype) < x, jnp.nextafter(near, jnp.array(np.inf, dtype)), near)


def _in_steps(values: Array, scales: Array, layout: Layout) -> Array:
    """Values divided by their scales; 0 where the scale is zero or NaN, since any code then serves."""
    steps = for_each_input(scales, layout)
    return jnp.where(steps > 0, values / steps, 0)


def _encode_with_table(values: Array, table: Array, layout: Layout, scale_dtype: np.dtype) -> _Encoded:
    peak = jnp.where(jnp.isfinite(table).all(), jnp.abs(table).max(), np.nan)
    scales = _quotient(_block_peaks(values, layout), peak).astype(scale_dtype)
    order = jnp.argsort(table)
    halves = table[order] / 2
    ranks = jnp.searchsorted(halves[:-1] + halves[1:], _in_steps(values, scales, layout))
    return _Encoded(order.astype(np.uint8)[ranks], scales)


def _encode_symmetric(values: Array, layout: Layout) -> _Encoded:
    zero = 2 ** (layout.bits - 1)
    low, high = _block_ranges(values, layout)
    # Code 0 has no positive counterpart. Only a block that spans all the codes, such as -8 to 7, uses it.
    spans_all = low / zero * (zero - 1) == -high
    scales = _quotient(jnp.where(spans_all, high, jnp.maximum(jnp.abs(low), jnp.abs(high))), zero - 1)
    codes = jnp.clip(jnp.round(_in_steps(values, scales, layout)) + zero, 0, 2 * zero - 1)
    return _Encoded(codes.astype(np.uint8), scales)


def _encode_with_offsets(values: Array, layout: Layout, weight_dtype: np.dtype) -> _Encoded:
    top = 2**layout.bits - 1
    dtype = weight_dtype if weight_dtype.itemsize == 2 else jnp.dtype(jnp.bfloat16)
    low, high = _block_ranges(values, layout)
    offsets = -_rounded_up(-low, dtype)
    scales = _rounded_up(_quotient(high - offsets.astype(np.float32), top), dtype)
    starts = for_each_input(offsets, layout)
    codes = jnp.clip(jnp.round(_in_steps(values - starts, scales, layout)), 0, top)
    # Near the dtype's largest number, the nearest code can stand for one beyond it.
    overflows = codes * for_each_input(scales, layout) + starts > float(jnp.finfo(weight_dtype).max)
    return _Encoded(jnp.where(overflows, codes - 1, codes).astype(np.uint8), scales, offsets)


def _encode_floats(values: Array, layout: Layout, format: Format, tensor_scale: Array | None) -> _Encoded:
    assert format.floats is not None
    peaks, top = _block_peaks(values, layout), minifloat.largest(format.floats)
    if format.scale_floats is None:
        scales = _quotient(peaks, top)
    else:
        if tensor_scale is None:
            # By the MX standard, the peak and the largest code get one exponent. The peak may saturate.
            exponents = lax.bitcast_convert_type(peaks, np.int32) >> 23
            scales = jnp.maximum(exponents - int(np.log2(top)), 0).astype(np.uint8)
        else:
            scales = minifloat.nearest(peaks / top / tensor_scale, format.scale_floats)
        scales = jnp.where(jnp.isnan(peaks), minifloat.NAN_BYTE, scales)
    steps = as_floats(scales, format.scale_floats) * (1 if tensor_scale is None else tensor_scale)
    return _Encoded(minifloat.nearest(_in_steps(values, steps, layout), format.floats), scales)


def _finite_peak(slab: Array) -> Array:
    sizes = jnp.abs(slab.astype(np.float32))
    return sizes.max((-2, -1), keepdims=True, initial=0, where=jnp.isfinite(sizes))


def _tensor_scale(peak: Array, format: Format) -> Array:
    """Gives a weight's peak the largest code and the largest block scale."""
    assert format.floats is not None and format.scale_floats is not None
    top = minifloat.largest(format.floats) * minifloat.largest(format.scale_floats)
    return jnp.maximum(_quotient(peak, top), np.finfo(np.float32).tiny)


@functools.partial(jax.jit, static_argnames=("layout", "format"))
def _encode(
    slab: Array, table: Array | None, tensor_scale: Array | None, layout: Layout, format: str
) -> _Encoded:
    values = slab.astype(np.float32)
    slab = values if slab.dtype == np.float64 else slab  # No scale is wider than float32.
    if table is not None:
        # A named table peaks at 1, so its scale is one of the weights and loses nothing in their dtype.
        encoded = _encode_with_table(values, table, layout, (values if format == OWN_TABLE else slab).dtype)
    elif FORMATS[format].floats is not None:
        encoded = _encode_floats(values, layout, FORMATS[format], tensor_scale)
    elif "offsets" in FORMATS[format].arrays:
        encoded = _encode_with_offsets(values, layout, slab.dtype)
    else:
        encoded = _encode_symmetric(values, layout)
    return encoded._replace(codes=pack(encoded.codes, layout.bits))


@one_program("layout", "format")
def _quantize(weight: Array, table: Array | None, layout: Layout, format: str) -> QuantizedWeight:
    weight, table = lax.stop_gradient((weight, table))
    slabs = min(max(weight.size // _MIN_SLAB_VALUES, 1), _MAX_SLABS)
    columns = -(-layout.outputs // slabs)

    def over_slabs(update: Callable[[State, Array, Array], State], state: State) -> State:
        def step(index: Array, state: State) -> State:
            first = jnp.minimum(index * columns, layout.outputs - columns)  # The last slab may overlap.
            # Without the barrier, XLA:CPU of JAX 0.10 widens a whole bfloat16 weight ahead of the loop.
            source, first = lax.optimization_barrier((weight, first))
            return update(state, lax.dynamic_slice_in_dim(source, first, columns, axis=-1), first)

        return lax.fori_loop(0, -(-layout.outputs // columns), step, state) if weight.size else state

    named, tensor_scale = format_of(format, layout.bits), None
    if "output_scales" in named.arrays:
        zeros = jnp.zeros_like(weight, np.float32, (*weight.shape[:-2], 1, 1))
        peak = over_slabs(lambda peak, slab, _: jnp.maximum(peak, _finite_peak(slab)), zeros)
        tensor_scale = _tensor_scale(peak, named)
    encode = functools.partial(_encode, table=table, tensor_scale=tensor_scale, layout=layout, format=format)

    def store(stored: _Encoded, slab: Array, first: Array) -> _Encoded:
        return jax.tree.map(
            lambda whole, x: lax.dynamic_update_slice_in_dim(whole, x, first, -1), stored, encode(slab)
        )

    empty = jax.tree.map(
        lambda x: jnp.zeros_like(weight, x.dtype, (*x.shape[:-1], layout.width)),
        jax.eval_shape(encode, weight[..., :columns]),
    )
    stored = over_slabs(store, empty)
    if table is not None:
        table = jnp.broadcast_to(table, (*weight.shape[:-2], table.size))
    if tensor_scale is not None:  # Stored for each output, so that weights can be concatenated.
        is_output = np.arange(layout.width) < layout.outputs
        tensor_scale = jnp.where(is_output.reshape(*[1] * (weight.ndim - 1), layout.width), tensor_scale, 0)
    return make_weight(
        layout, format, weight.dtype, **stored._asdict(), table=table, output_scales=tensor_scale
    )


def _read_format(format: Any) -> tuple[str, int, ArrayLike | None]:
    if isinstance(format, str):
        named = FORMATS[checks.format_name(format)]
        return str(format), named.bits, named.table
    if isinstance(format, int | type | np.dtype):
        raise TypeError(
            f"format must be a name or a table of 256 or 16 values, but got {format!r}; give a name, such as "
            '"int8" or "nf4"'
        )
    table = checks.table("format", format)
    return OWN_TABLE, BITS_OF_TABLE_SIZE[table.size], table


def _read_block_size(block_size: Any, format: str, bits: int, inputs: int) -> int | None:
    fixed = format_of(format, bits).block_size
    if isinstance(block_size, str) and block_size == "auto":
        return fixed or _USUAL_BLOCK_SIZE
    if block_size is not None:
        remedy = "; it counts inputs of one output, and None stands for all of them"
        block_size = checks.integer("block_size", block_size, min(MIN_BLOCK_SIZE, max(inputs, 1)), remedy)
    if fixed and block_size != fixed:
        raise ValueError(
            f'block_size must be {fixed} or "auto" for {format}, but got {block_size}; its standard fixes '
            "the size, so leave block_size out"
        )
    return block_size


def quantize(
    weight: ArrayLike, format: FormatLike = "dynamic8", *, block_size: BlockSize = "auto"
) -> QuantizedWeight:
    """Quantizes a weight: rounds each value to the nearest one that the format has.

    A block of zeros decodes to zeros. A block with a NaN or an infinity decodes to NaN throughout.

    Args:
        weight: floats `[..., in, out]`, as Flax stores a kernel. float64 is first rounded to float32.
        format: `"dynamic8"`, `"int8"`, `"uint8"` or `"fp8"` for 8 bits; `"nf4"`, `"fp4"`, `"int4"`,
            `"uint4"`, `"mxfp4"` or `"nvfp4"` for 4; or your own table of 256 or 16 values.
        block_size: how many inputs of one output share a scale: 16 or more, or None for all of them. `"auto"`
            is 64, except that the standards fix 32 for `"mxfp4"` and 16 for `"nvfp4"`.

    Returns:
        The quantized weight, with the same shape. Leading dims make it a stack of weights.

    Raises:
        TypeError: for an argument of the wrong type or dtype.
        ValueError: for a bad shape or value.
    """
    weight = checks.float_array("weight", weight)
    if weight.ndim < 2:
        raise ValueError(
            f"weight must have shape [..., in, out], but got {weight.shape}; leave vectors, such as biases "
            "and norms, in floats"
        )
    name, bits, table = _read_format(format)
    inputs, outputs = weight.shape[-2:]
    layout = Layout.blocked(inputs, outputs, bits, _read_block_size(block_size, name, bits, inputs))
    return sharded_like(weight, functools.partial(_quantize, layout=layout, format=name), weight, table)
