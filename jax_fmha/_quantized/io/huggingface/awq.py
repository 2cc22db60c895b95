"""AWQ's `gemm` packing: int32 words of eight outputs' codes or zero points, the even outputs first."""

import functools

import numpy as np

from jax_fmha._quantized.checks import FLOAT_DTYPES
from jax_fmha._quantized.io import repack
from jax_fmha._quantized.io.huggingface.layer import Layer, Method, needs_zero_points
from jax_fmha._quantized.io.huggingface.settings import Settings
from jax_fmha._quantized.io.tensor import Reader
from jax_fmha._quantized.layout import Layout
from jax_fmha._quantized.weight import QuantizedWeight

MARKS = (".qweight", ".qzeros")
_OUTPUT_OF_NIBBLE = (0, 2, 4, 6, 1, 3, 5, 7)


def _by_output(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Takes a value for each byte's low nibble and one for its high nibble."""
    columns = np.empty((len(low), 2 * low.shape[1]), np.uint8)
    for nibble, output in enumerate(_OUTPUT_OF_NIBBLE):
        columns[:, output::8] = (high if nibble % 2 else low)[:, nibble // 2 :: 4]
    return columns


def _codes(rows: np.ndarray) -> np.ndarray:
    return _by_output(repack.packed(rows & 15), repack.packed(rows >> 4))


def _open(group_size: int | None, symmetric: bool, layer: Layer) -> Reader:
    qweight = layer.matrix(".qweight", ["int32"])
    inputs, words = qweight.shape
    layout = Layout.blocked(inputs, 8 * words, 4, group_size)
    why = f"qweight {qweight.shape} with AWQ's gemm packing and group_size {group_size or -1}"
    scales = layer.part(".scales", FLOAT_DTYPES, (layout.blocks, layout.outputs), why)
    qzeros = layer.part(".qzeros", ["int32"], (layout.blocks, words), why)

    def read() -> QuantizedWeight:
        arrays = {"codes": repack.by_inputs(qweight, layout, _codes)}
        arrays["scales"] = repack.padded(scales.read(), layout)
        pairs = qzeros.read().view(np.uint8)
        if needs_zero_points(zero_points := _by_output(pairs & 15, pairs >> 4), 4, symmetric):
            arrays["zero_points"] = repack.padded(zero_points, layout)
        return repack.on_device(layout, "int4", arrays)

    return read


def method(settings: Settings) -> Method:
    settings.choice("bits", [4], 4)
    for key in ("version", "format", "checkpoint_format"):  # Writers differ in its name.
        settings.choice(key, ["gemm"], "gemm")
    if settings.get("backend") == "llm-awq":
        raise settings.error("backend", "one that packs as AutoAWQ does")
    symmetric = not settings.flag("zero_point", True)
    return Method(
        MARKS, (".scales",), [functools.partial(_open, settings.group_size(default=128), symmetric)]
    )
