"""Where a weight's codes and scales lie in its arrays. The kernels read exactly this."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

MIN_BLOCK_SIZE = 16
_ROW_ALIGNMENT = 16
# Padding a narrower weight would add too many bits a value, so the matmul pads it on each call.
_PADDED_FROM_OUTPUTS = 2048


@dataclasses.dataclass(frozen=True)
class Layout:
    """Each array's rows are inputs, and its columns outputs.

    Value `(k, n)` takes row `(k + n * skew % block_size) // block_size` of the scales. `skew` is 0 except
    for imported blocks that straddle two outputs.
    """

    inputs: int
    outputs: int
    bits: int
    block_size: int
    skew: int = 0

    def __post_init__(self) -> None:
        if self.bits not in (4, 8):
            raise ValueError(f"bits must be 4 or 8, but got {self.bits}")
        if self.block_size < MIN_BLOCK_SIZE and (self.skew or self.block_size != max(self.inputs, 1)):
            raise ValueError(
                f"block_size must be at least {MIN_BLOCK_SIZE} or cover all {self.inputs} inputs, "
                f"but got {self.block_size}"
            )
        if self.skew not in (0, self.inputs % self.block_size):
            raise ValueError(f"skew must be 0 or {self.inputs % self.block_size}, but got {self.skew}")
        if self.block_size * self.skew >= 2**31:
            raise ValueError(
                "block_size * (inputs % block_size) must be under 2**31 where blocks straddle outputs, but "
                f"got block_size {self.block_size} with {self.inputs} inputs; use smaller blocks"
            )

    @classmethod
    def blocked(cls, inputs: int, outputs: int, bits: int, block_size: int | None) -> "Layout":
        """Blocks that start anew at each output. None is one block for each output."""
        whole = max(inputs, 1)
        return cls(inputs, outputs, bits, whole if block_size is None else min(block_size, whole))

    @property
    def rows(self) -> int:
        """The rows of the codes."""
        return -(-self.inputs * self.bits // 8)

    @property
    def blocks(self) -> int:
        """The rows of the scales and offsets."""
        largest_shift = self.block_size - math.gcd(self.skew, self.block_size)
        return -(-(self.inputs + largest_shift) // self.block_size)

    @property
    def width(self) -> int:
        """The columns of the codes, scales and offsets: the outputs, then zeros."""
        padding = -self.outputs % _ROW_ALIGNMENT if self.outputs >= _PADDED_FROM_OUTPUTS else 0
        return self.outputs + padding

    def shard(self, input_shards: int, output_shards: int) -> "Layout | None":
        """The layout of each shard, or None if the shards would not all be weights of one layout."""
        inputs, outputs = self.inputs // input_shards, self.outputs // output_shards
        whole_blocks = not self.skew and (self.blocks == 1 or inputs % self.block_size == 0)
        if input_shards > 1 and (self.inputs % input_shards or inputs * self.bits % 8 or not whole_blocks):
            return None
        if output_shards > 1 and (
            outputs * output_shards != self.width or outputs * self.skew % self.block_size
        ):
            return None
        block_size = self.block_size if self.skew else min(self.block_size, max(inputs, 1))
        return Layout(inputs, outputs, self.bits, block_size, self.skew)

    def checked_shard(self, name: str, input_shards: int, output_shards: int) -> "Layout":
        if (layout := self.shard(input_shards, output_shards)) is None:
            raise ValueError(
                f"{name} must be sharded into equal pieces of whole blocks, but got {input_shards} x "
                f"{output_shards} pieces of {self}; use fewer shards or a smaller block_size, or shard its "
                "other dim"
            )
        return layout


def pack(codes: Array, bits: int) -> Array:
    """Codes `[..., inputs, columns]` as bytes. Of two 4-bit codes, the first takes the high nibble."""
    if bits == 8:
        return codes
    *stack, inputs, columns = codes.shape
    even = jnp.pad(codes, [*[(0, 0)] * len(stack), (0, inputs % 2), (0, 0)])
    pairs = even.reshape(*stack, (inputs + 1) // 2, 2, columns)
    return pairs[..., 0, :] << 4 | pairs[..., 1, :]


def unpack(packed: Array, bits: int, inputs: int) -> Array:
    """The inverse of `pack`."""
    if bits == 8:
        return packed
    *stack, rows, columns = packed.shape
    # A full-size iota: for two shifts that are then broadcast, XLA:GPU would launch a separate kernel.
    is_low = lax.broadcasted_iota(np.uint8, (*stack, rows, 2, columns), len(stack) + 1)
    pairs = packed[..., None, :] >> (4 - 4 * is_low) & 15
    return pairs.reshape(*stack, 2 * rows, columns)[..., :inputs, :]
