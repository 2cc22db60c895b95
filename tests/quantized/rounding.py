"""What `precision="8bit"` multiplies, in plain JAX: x and the weight as the kernels round them.

On a CPU, whose division is exact, each step rounds as the kernels' does.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_fmha
from jax_fmha._quantized.formats.decode import as_floats, for_each_input
from jax_fmha._quantized.formats.named import format_of
from jax_fmha._quantized.layout import unpack

_LEAST_SCALE = np.finfo(np.float32).tiny


def multiplies_in_fp8(w):
    layout = w.layout
    return w.format == "fp8" and not layout.skew and (layout.blocks == 1 or layout.block_size % 128 == 0)


def _rounded_to(dtype, x):
    return jax.lax.optimization_barrier(x.astype(dtype)).astype(jnp.float32)


_as_float16 = functools.partial(_rounded_to, jnp.float16)


@functools.partial(jax.jit, static_argnames="in_fp8")
def rounded_rows(x, in_fp8):
    """float32. A row that is not finite is NaN."""
    x = jnp.asarray(x, jnp.float32)
    low, high = x.min(-1, keepdims=True, initial=0), x.max(-1, keepdims=True, initial=0)
    step = jnp.maximum(high, -low) * (1 / 448) if in_fp8 else (high / 2 - low / 2) * (1 / 127)
    scale = jnp.where(jnp.isfinite(x).all(-1, keepdims=True), jnp.maximum(step, _LEAST_SCALE), np.nan)
    steps, lowest = jax.lax.optimization_barrier((x * (1 / scale), low * (1 / scale)))
    if in_fp8:
        return _rounded_to(jnp.float8_e4m3fn, steps) * scale
    zero = 1.5 * 2**23 - jnp.round(lowest)  # Around it, float32 counts in ones. A tie goes to the even code.
    return (jax.lax.optimization_barrier(steps + zero) - zero) * scale


@jax.jit
def rounded_weight(w):
    """float32 `[..., in, out]`."""
    layout, format = w.layout, format_of(w.format, w.layout.bits)
    is_by_channel = w.format == "int8" and layout.blocks == 1 and w.zero_points is None
    if multiplies_in_fp8(w) or is_by_channel:
        return jax_fmha.dequantize(w, jnp.float32)

    codes = unpack(jnp.asarray(w.codes), layout.bits, layout.inputs).astype(jnp.int32)
    scales = jnp.asarray(as_floats(jnp.asarray(w.scales), format.scale_floats), jnp.float32)
    scales = scales if w.output_scales is None else scales * w.output_scales
    offsets = jnp.zeros_like(scales) if w.offsets is None else jnp.asarray(w.offsets, jnp.float32)
    if w.table is not None:
        table = jnp.asarray(w.table)[..., None, :]
        levels = _as_float16(jnp.take_along_axis(table, codes, -1))
        ends = table.min(-1, keepdims=True, initial=0), table.max(-1, keepdims=True, initial=0)
    elif format.floats is not None:
        levels, top = as_floats(codes, format.floats), float(np.nanmax(format.floats))
        ends = -top, top
    else:
        middle = 2 ** (layout.bits - 1) * format.takes_zero_points
        zeros = jnp.full_like(scales, middle) if w.zero_points is None else jnp.float32(w.zero_points)
        levels, ends = (
            jnp.float32(codes) - for_each_input(zeros, layout),
            (-zeros, 2**layout.bits - 1 - zeros),
        )

    ends = jnp.concatenate([end * scales + offsets for end in ends], -2)
    step = jnp.maximum(ends * (1 / 127), ends * (-1 / 128)).max(-2, keepdims=True, initial=_LEAST_SCALE)
    step = jnp.where(jnp.isfinite(ends).all(-2, keepdims=True), step, np.nan)
    scales, offsets = (for_each_input(_as_float16(x * (1 / step)), layout) for x in (scales, offsets))
    steps = levels * scales if w.offsets is None else _as_float16(levels * scales + offsets)
    values = (jnp.round(steps) * step)[..., : layout.outputs]
    if w.input_order is None:
        return values
    return jnp.take_along_axis(values, jnp.argsort(w.input_order)[..., None], -2)


def quantized_matmul(x, w, bias=None, *, precision=None, implementation=None):
    """Stands in for the public function on any device. It rounds at every size."""
    if precision is None:
        return jax_fmha.quantized_matmul(x, w, bias, implementation=implementation)
    y = jnp.matmul(rounded_rows(x, multiplies_in_fp8(w)), rounded_weight(w), precision="highest")
    return (y if bias is None else y + bias).astype(x.dtype)
