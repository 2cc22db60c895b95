"""Random weights of every kind, and the definition of the stored form. Both are NumPy alone."""

import re

import jax
import ml_dtypes
import numpy as np

from jax_fmha._quantized.formats.named import FORMATS
from jax_fmha._quantized.layout import Layout
from jax_fmha._quantized.weight import make_weight

E2M1, E4M3, E8M0 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
CODE_TYPES = {"fp8": E4M3, "mxfp4": E2M1, "nvfp4": E2M1}
SCALE_TYPES = {"mxfp4": E8M0, "nvfp4": E4M3}
# A format, and what it has beside its own arrays. "skew" is blocks that straddle outputs.
KINDS = (*FORMATS, "int4+zeros", "int8+zeros", "int4+zeros+order", "int8+order", "nf4+skew")


def random_weight(kind, *shape, block_size=32, seed=0):
    """Values of about 1. Every array differs between the weights of a stack, a table too."""
    rng, (format, *extras), (*stack, inputs, outputs) = np.random.default_rng(seed), kind.split("+"), shape
    bits, table = FORMATS[format].bits, FORMATS[format].table
    layout = Layout.blocked(inputs, outputs, bits, FORMATS[format].block_size or block_size)
    if "skew" in extras:
        layout = Layout(inputs, outputs, bits, layout.block_size, inputs % layout.block_size)
    per_code, per_block = ((*stack, rows, outputs) for rows in (layout.rows, layout.blocks))
    arrays = {"codes": rng.integers(256, size=per_code, dtype=np.uint8)}
    sizes = rng.uniform(0.3, 1, per_block)
    if table is not None:
        arrays["table"] = np.float32(table * rng.uniform(0.5, 2, (*stack, 1)))
        arrays["scales"] = np.float32(sizes)
    elif format == "fp8":
        arrays["codes"] = (64 * rng.standard_normal(per_code, np.float32)).clip(-448, 448).astype(E4M3)
        arrays["scales"] = np.float32(sizes / 64)
    elif format == "mxfp4":
        arrays["scales"] = (sizes / 2).astype(E8M0)
    elif format == "nvfp4":
        arrays["scales"] = (448 * sizes).astype(E4M3)
        arrays["output_scales"] = np.float32(rng.uniform(0.3, 1, (*stack, 1, outputs)) / 1000)
    else:
        arrays["scales"] = np.float16(sizes / 2 ** (bits - 2))
    if format.startswith("uint"):
        arrays["offsets"] = np.float16(sizes * rng.uniform(-2.5, -1.5, per_block))
    if "zeros" in extras:
        arrays["zero_points"] = rng.integers(2**bits, size=per_block, dtype=np.uint8)
    if "order" in extras:
        arrays["input_order"] = np.int32(rng.random((*stack, inputs)).argsort(-1))
    if inputs * bits % 8:
        arrays["codes"][..., -1, :] &= 0xF0

    def stored(x):
        x = x.view(np.uint8) if x.itemsize == 1 else x
        return np.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, (layout.width - outputs) * (x.ndim == len(shape)))])

    return make_weight(layout, format, np.dtype(np.float32), **jax.tree.map(stored, arrays))


def _meaning(w):
    """A function from codes `[..., in, out, any]` to the float64 values that they stand for."""
    layout = w.layout
    k, n = np.ogrid[: layout.inputs, : layout.outputs]
    block = (k + n * layout.skew % layout.block_size) // layout.block_size

    def spread(x, dtype=None):
        x = np.asarray(x)
        return x.view(dtype or x.dtype).astype(np.float64)[..., block, n, None]

    def meaning(codes):
        scales = spread(w.scales, SCALE_TYPES.get(w.format))
        if w.output_scales is not None:
            scales = scales * np.asarray(w.output_scales)[..., : layout.outputs, None]
        if w.offsets is not None:
            return codes * scales + spread(w.offsets)
        if w.table is not None:
            return np.take_along_axis(np.asarray(w.table)[..., None, None, :], codes, -1) * scales
        if w.format in CODE_TYPES:
            return codes.view(CODE_TYPES[w.format]).astype(np.float64) * scales
        return (
            codes - (2.0 ** (layout.bits - 1) if w.zero_points is None else spread(w.zero_points))
        ) * scales

    return meaning


def levels(w):
    """`[in, out, codes]`: what each code would stand for at each stored place."""
    return _meaning(w)(np.arange(2**w.layout.bits, dtype=np.uint8)[None, None])


def codes_of(w):
    """`[..., in, out]`, in the stored order."""
    codes = np.asarray(w.codes)
    if w.layout.bits == 4:
        *stack, rows, width = codes.shape
        codes = np.stack([codes >> 4, codes & 15], -2).reshape(*stack, 2 * rows, width)
    return codes[..., : w.layout.inputs, : w.layout.outputs]


def by_definition(w):
    """float64 `[..., in, out]`."""
    rows = _meaning(w)(codes_of(w)[..., None])[..., 0]
    if w.input_order is None:
        return rows
    values = np.full_like(rows, np.nan)
    np.put_along_axis(values, np.asarray(w.input_order)[..., None], rows, -2)
    return values


def specs(w, *axes):
    """`w` with a PartitionSpec for each array, from the mesh axes of its dims."""

    def spec(x):
        own = axes if x.ndim == len(axes) else (*axes[:-2], None)
        return jax.P(*(None if size == 1 else axis for size, axis in zip(x.shape, own, strict=True)))

    return jax.tree.map(spec, w)


def placed(w, mesh, *axes):
    return jax.device_put(w, jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs(w, *axes)))


def are_gathered(compiled):
    """Whether a program all-gathers codes, or any other bytes."""
    return bool(re.search(r"u8\[.* all-gather(-start)?\(", compiled.as_text()))
