"""bitsandbytes: the weights that `from_bitsandbytes` gives, with their codes read by slabs."""

import numpy as np

from jax_fmha._quantized import checks
from jax_fmha._quantized.checks import FLOAT_DTYPES
from jax_fmha._quantized.io import flat_blocks, repack
from jax_fmha._quantized.io.bitsandbytes import flat_scales, from_bitsandbytes
from jax_fmha._quantized.io.entries import Record
from jax_fmha._quantized.io.huggingface.layer import Layer, Method
from jax_fmha._quantized.io.huggingface.settings import Settings
from jax_fmha._quantized.io.tensor import DOWNLOAD_AGAIN, Reader
from jax_fmha._quantized.layout import Layout
from jax_fmha._quantized.weight import QuantizedWeight

_STATE = ".weight.quant_state.bitsandbytes__"
_MARKS_4BIT = (f"{_STATE}nf4", f"{_STATE}fp4", ".weight.absmax")
_OTHERS_4BIT = (".weight", ".weight.quant_map", ".weight.nested_absmax", ".weight.nested_quant_map")
MARKS = (*_MARKS_4BIT, ".SCB")


def _open_4bit(layer: Layer) -> Reader:
    format = "fp4" if f"{_STATE}fp4" in layer.parts else "nf4"
    stored = layer.part(_STATE + format, ["uint8"])
    try:
        state = Record({stored.name: stored.read()}, stored.name)
        outputs, inputs = (checks.integer("each size in shape", size, least=1) for size in state["shape"])
        block_size = checks.integer("blocksize", state["blocksize"], least=1)
        layout = flat_blocks.layout_of(inputs, outputs, 4, block_size)
        dtype = checks.float_dtype("dtype", state.get("dtype", "float32"))
        if nested := "nested_blocksize" in state:
            nested_size = checks.integer("nested_blocksize", state["nested_blocksize"], least=1)
            float(state["nested_offset"])
    except (TypeError, ValueError) as error:
        raise stored.error(f"does not describe a weight: {error}; {DOWNLOAD_AGAIN}") from error
    why, blocks = f"shape {(outputs, inputs)} in blocks of {block_size}", -(-outputs * inputs // block_size)
    storage = layer.part(".weight", ["uint8", "int8", *FLOAT_DTYPES]).dtype  # It only relabels the bytes.
    codes = layer.part(".weight", [storage.name], (-(-outputs * inputs // (2 * storage.itemsize)),), why)
    table = layer.part(".weight.quant_map", FLOAT_DTYPES, (16,), "4 bits")
    scales = [layer.part(".weight.absmax", ["uint8"] if nested else FLOAT_DTYPES, (blocks,), why)]
    if nested:
        scales.append(layer.part(".weight.nested_absmax", FLOAT_DTYPES, (-(-blocks // nested_size),), why))
        scales.append(layer.part(".weight.nested_quant_map", FLOAT_DTYPES, (256,), "8 bits"))

    def read() -> QuantizedWeight:
        if 2 * codes.nbytes != outputs * inputs or inputs % 2:  # Not whole bytes for each output.
            return from_bitsandbytes({x.name: x.read() for x in layer.parts.values()}, layer.name)
        flat = flat_scales({x.name: x.read() for x in scales}, codes.name, state)
        arrays = repack.by_outputs(codes, (), layout, lambda x: {"codes": x})
        arrays["table"] = table.read().astype(np.float32)
        placed = flat_blocks.rearrange_scales(flat, layout, block_size)
        return repack.on_device(layout, format, {**arrays, "scales": placed}, dtype)

    return read


def _open_8bit(layer: Layer) -> Reader:
    codes = layer.matrix(".weight", ["int8"])
    outputs, inputs = codes.shape
    layout = Layout.blocked(inputs, outputs, 8, None)
    peaks = layer.part(".SCB", FLOAT_DTYPES, (outputs,), f"a weight {codes.shape}").reshape(1, outputs)
    if (order := layer.parts.get(".weight_format")) and order.read().any():
        raise order.error("must be 0, for row-major codes, but is a GPU's tiled order; save the model again")

    def read() -> QuantizedWeight:
        arrays = repack.by_outputs(codes, (), layout, lambda x: {"codes": x ^ 128})
        arrays["scales"] = repack.padded(peaks.read().astype(np.float32) / np.float32(127), layout)
        return repack.on_device(layout, "int8", arrays)

    return read


def method(settings: Settings) -> Method:
    if settings.get("load_in_4bit"):
        return Method(_MARKS_4BIT, _OTHERS_4BIT, [_open_4bit])
    settings.choice("load_in_8bit", [True])
    return Method((".SCB",), (".weight", ".weight_format"), [_open_8bit])
