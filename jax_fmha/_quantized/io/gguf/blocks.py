"""Takes apart the blocks of each GGUF type.

Each function gets bytes `[blocks, bytes of a block, outputs]`, so that NumPy's loops run along the outputs.
It gives one code a byte, the scales, and the offsets if there are any, each as `[blocks, ..., outputs]`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gguf.quants import IQ4_NL

Parts = tuple[np.ndarray, ...]


class BlockType(NamedTuple):
    format: str
    bits: int
    block_size: int  # The inputs of one scale.
    unpack: Callable[[np.ndarray], Parts]
    table: tuple[int, ...] | None = None
    # Whether its scales are products of two levels, which come as float32 and may be rounded.
    two_levels: bool = False


def _half(x: np.ndarray, at: int) -> np.ndarray:
    return (x[:, at + 1 : at + 2].astype(np.uint16) * 256 | x[:, at : at + 1]).view(np.float16)


def _planes(x: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Of each run of bytes, the lowest `bits` of all come first, then the next `bits`, and so on."""
    blocks, _, outputs = x.shape
    runs = x.reshape(blocks, -1, run * outputs)
    planes = np.empty((blocks, runs.shape[1], 8 // bits, run * outputs), np.uint8)
    for i in range(8 // bits):
        np.bitwise_and(runs >> i * bits, 2**bits - 1, out=planes[:, :, i])
    return planes.reshape(blocks, -1, outputs)


def _five_bits(x: np.ndarray) -> np.ndarray:
    """From 4 bytes of top bits and 16 of nibbles."""
    return _planes(x[:, :4], 1, run=1) * 16 | _planes(x[:, 4:], 4, run=16)


def _q4_0(x: np.ndarray) -> Parts:
    return _planes(x[:, 2:], 4, run=16), _half(x, 0)


def _q4_1(x: np.ndarray) -> Parts:
    return _planes(x[:, 4:], 4, run=16), _half(x, 0), _half(x, 2)


def _q5_0(x: np.ndarray) -> Parts:
    return _five_bits(x[:, 2:]) + (128 - 16), _half(x, 0)


def _q5_1(x: np.ndarray) -> Parts:
    return _five_bits(x[:, 4:]), _half(x, 0), _half(x, 2)


def _q8_0(x: np.ndarray) -> Parts:
    return x[:, 2:] ^ 128, _half(x, 0)


def _mxfp4(x: np.ndarray) -> Parts:
    return _planes(x[:, 1:], 4, run=16), x[:, :1]


def _scales_and_offsets(x: np.ndarray) -> Parts:
    """Eight of each, as 6-bit multiples of a float16. The last four's top bits lie above the first four."""
    scales, minima, low = x[:, 4:8], x[:, 8:12], x[:, 12:16]
    scales = np.concatenate([scales & 63, (scales >> 6) * 16 | low & 15], 1)
    minima = np.concatenate([minima & 63, (minima >> 6) * 16 | low >> 4], 1)
    return _half(x, 0).astype(np.float32) * scales, -_half(x, 2).astype(np.float32) * minima


def _q4_k(x: np.ndarray) -> Parts:
    return _planes(x[:, 16:], 4, run=32), *_scales_and_offsets(x)


def _q5_k(x: np.ndarray) -> Parts:
    codes = _planes(x[:, 16:48], 1, run=32) * 16 | _planes(x[:, 48:], 4, run=32)
    return codes, *_scales_and_offsets(x)


def _q6_k(x: np.ndarray) -> Parts:
    codes = _planes(x[:, 128:192], 2, run=32) * 16 | _planes(x[:, :128], 4, run=64)
    return codes + (128 - 32), _half(x, 208).astype(np.float32) * x[:, 192:208].view(np.int8)


BLOCK_TYPES = {
    "Q4_0": BlockType("int4", 4, 32, _q4_0),
    "Q4_1": BlockType("uint4", 4, 32, _q4_1),
    "Q5_0": BlockType("int8", 8, 32, _q5_0),
    "Q5_1": BlockType("uint8", 8, 32, _q5_1),
    "Q8_0": BlockType("int8", 8, 32, _q8_0),
    "Q4_K": BlockType("uint4", 4, 32, _q4_k, two_levels=True),
    "Q5_K": BlockType("uint8", 8, 32, _q5_k, two_levels=True),
    "Q6_K": BlockType("int8", 8, 16, _q6_k, two_levels=True),
    "IQ4_NL": BlockType("table", 4, 32, _q4_0, table=IQ4_NL.kvalues),
    "MXFP4": BlockType("mxfp4", 4, 32, _mxfp4),
}
