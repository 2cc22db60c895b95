"""The named formats: what a code stands for."""

import dataclasses

import numpy as np

from jax_fmha._quantized.formats.minifloat import E2M1, E4M3, E8M0

OWN_TABLE = "table"
BITS_OF_TABLE_SIZE = {256: 8, 16: 4}


@dataclasses.dataclass(frozen=True, eq=False)
class Format:
    """A code stands for a *level*, and a weight is `level * scale`, plus its offset if it has one.

    The level is the code's entry in `floats` or in the weight's table. Otherwise it is the code itself, less
    its zero point if the format has no offsets. That is `2**(bits - 1)`, unless the weight stores its own.
    """

    bits: int
    arrays: tuple[str, ...] = ()  # That each weight has, beside its codes and scales.
    table: np.ndarray | None = None  # That `quantize` gives a weight.
    floats: np.ndarray | None = None  # The value of each code, if codes are floats.
    scale_floats: np.ndarray | None = None  # The value of each byte, if scales are 8-bit floats.
    block_size: int | None = None  # If a standard fixes it.

    @property
    def takes_zero_points(self) -> bool:
        return not self.arrays and self.floats is None


def _dynamic8() -> np.ndarray:
    """bitsandbytes' dynamic type: seven decades, each with twice the entries of the one below."""
    tenth, decades = np.float32(0.1), []
    for exponent in range(7):
        parts = 2**exponent
        i, step = np.arange(parts + 1), float((1 - tenth) / parts)
        # Float32 steps from the nearer end round as torch.linspace does, so the table has the same bits.
        edges = np.where(i < (parts + 1) // 2, tenth + step * i, 1 - step * (parts - i)).astype(np.float32)
        decades.append((edges[:-1] + edges[1:]) / 2 * 10.0 ** (exponent - 6))
    positive = np.concatenate(decades)
    return np.concatenate([-positive[::-1], [0], positive, [1]]).astype(np.float32)


def _fp4() -> np.ndarray:
    """bitsandbytes' 4-bit float, in its order: bit 3 is the sign."""
    positive = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
    return np.concatenate([positive, -positive]).astype(np.float32)


# QLoRA's NormalFloat: quantiles of a normal distribution, with an exact zero.
_NF4 = np.array(
    [
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ],
    np.float32,
)  # fmt: skip

FORMATS = {
    "dynamic8": Format(8, ("table",), _dynamic8()),
    "nf4": Format(4, ("table",), _NF4),
    "fp4": Format(4, ("table",), _fp4()),
    "int8": Format(8),
    "int4": Format(4),
    "uint8": Format(8, ("offsets",)),
    "uint4": Format(4, ("offsets",)),
    "fp8": Format(8, floats=E4M3),
    "mxfp4": Format(4, floats=E2M1, scale_floats=E8M0, block_size=32),
    "nvfp4": Format(4, ("output_scales",), floats=E2M1, scale_floats=E4M3, block_size=16),
}


def format_of(name: str, bits: int) -> Format:
    return Format(bits, ("table",)) if name == OWN_TABLE else FORMATS[name]
