"""bitsandbytes: checks a layer's sizes when the checkpoint is opened, for `from_bitsandbytes` to read it."""

import contextlib
import math
from collections.abc import Iterator

import jax

from jax_fmha._quantized import checks
from jax_fmha._quantized.io.bitsandbytes import from_bitsandbytes
from jax_fmha._quantized.io.entries import Record
from jax_fmha._quantized.io.huggingface.layer import Layer, Method
from jax_fmha._quantized.io.huggingface.settings import Settings
from jax_fmha._quantized.io.tensor import DOWNLOAD_AGAIN, Reader, Tensor
from jax_fmha._quantized.weight import QuantizedWeight

_STATES = tuple(f".weight.quant_state.bitsandbytes__{format}" for format in ("nf4", "fp4"))
_MARKS_4BIT = (*_STATES, ".weight.absmax")
_OTHERS_4BIT = (".weight", ".weight.quant_map", ".weight.nested_absmax", ".weight.nested_quant_map")
MARKS = (*_MARKS_4BIT, ".SCB")


@contextlib.contextmanager
def _naming(tensor: Tensor) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise tensor.error(f"cannot be decoded: {error}; {DOWNLOAD_AGAIN}") from error


def _reader(layer: Layer) -> Reader:
    def read() -> QuantizedWeight:
        parts = {tensor.name: tensor.read() for tensor in layer.parts.values()}
        with _naming(layer.parts[".weight"]):
            return jax.block_until_ready(from_bitsandbytes(parts, layer.name))

    return read


def _open_4bit(layer: Layer) -> Reader:
    stored = layer.part(next((x for x in _STATES if x in layer.parts), _STATES[0]), ["uint8"])
    with _naming(stored):
        state = Record({stored.name: stored.read()}, stored.name)
        outputs, inputs = (checks.integer("each size in shape", size, least=1) for size in state["shape"])
        block_size = checks.integer("blocksize", state["blocksize"], least=1)
        nested_size = checks.integer("nested_blocksize", state.get("nested_blocksize", 1), least=1)
    why, blocks = f"shape {(outputs, inputs)} in blocks of {block_size}", -(-outputs * inputs // block_size)
    codes = layer.part(".weight", ["uint8", "int8", *checks.FLOAT_DTYPES])
    layer.part(".weight", [codes.dtype.name], (math.ceil(outputs * inputs / 2) // codes.dtype.itemsize,), why)
    layer.part(".weight.quant_map", checks.FLOAT_DTYPES, (16,), "4 bits")
    nested = "nested_blocksize" in state
    layer.part(".weight.absmax", ["uint8"] if nested else checks.FLOAT_DTYPES, (blocks,), why)
    if nested:
        layer.part(".weight.nested_absmax", checks.FLOAT_DTYPES, (-(-blocks // nested_size),), why)
        layer.part(".weight.nested_quant_map", checks.FLOAT_DTYPES, (256,), "8 bits")
    return _reader(layer)


def _open_8bit(layer: Layer) -> Reader:
    codes = layer.matrix(".weight", ["int8"])
    layer.part(".SCB", checks.FLOAT_DTYPES, codes.shape[:1], f"a weight {codes.shape}")
    if (order := layer.parts.get(".weight_format")) and order.read().any():
        raise order.error("must be 0, for row-major codes, but is a GPU's tiled order; save the model again")
    return _reader(layer)


def method(settings: Settings) -> Method:
    if settings.get("load_in_4bit"):
        return Method(_MARKS_4BIT, _OTHERS_4BIT, [_open_4bit])
    settings.choice("load_in_8bit", [True])
    return Method((".SCB",), (".weight", ".weight_format"), [_open_8bit])
