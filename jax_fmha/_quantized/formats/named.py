"""The named formats: what a code stands for."""

import dataclasses

import numpy as np

OWN_TABLE = "table"
BITS_OF_TABLE_SIZE = {256: 8, 16: 4}


@dataclasses.dataclass(frozen=True, eq=False)
class Format:
    """With a table, a weight is `table[code] * scale`.

    Without one it is `code * scale + offset`, or, with no offsets, `(code - 2**(bits - 1)) * scale`.
    """

    bits: int
    table: np.ndarray | None = None
    has_offsets: bool = False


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
    "dynamic8": Format(8, _dynamic8()),
    "nf4": Format(4, _NF4),
    "fp4": Format(4, _fp4()),
    "int8": Format(8),
    "int4": Format(4),
    "uint8": Format(8, has_offsets=True),
    "uint4": Format(4, has_offsets=True),
}
