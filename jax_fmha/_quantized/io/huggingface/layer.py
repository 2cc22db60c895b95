"""A quantized layer's tensors, and what a quantization method tells about them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jax_fmha._quantized.io import repack
from jax_fmha._quantized.io.huggingface.settings import Settings
from jax_fmha._quantized.io.tensor import Reader, Tensor
from jax_fmha._quantized.layout import Layout

# The outputs and the inputs that share a scale. None is all of them.
Tile = tuple[int | None, int | None]
PER_TENSOR, PER_CHANNEL = (None, None), (1, None)
ACTIVATION_PARTS = (
    ".activation_scale",
    *(f".{side}_{part}" for side in ("input", "output") for part in ("scale", "zero_point", "global_scale")),
)


def _trimmed(shape: Sequence[int]) -> tuple[int, ...]:
    return _trimmed(shape[:-1]) if shape and shape[-1] == 1 else tuple(shape)


@dataclasses.dataclass(frozen=True)
class Layer:
    name: str
    parts: dict[str, Tensor]  # By what follows the layer's name.
    settings: Settings

    def disagreement(self, tensor: Tensor, text: str) -> ValueError:
        return tensor.error(f"{text}; check that {self.settings.path} belongs to these weights")

    def part(
        self, ending: str, dtypes: Sequence[str], shape: Sequence[int] | None = None, why: str = ""
    ) -> Tensor:
        """`why` says what the shape follows from. Final dims of 1 may be left out or added."""
        if ending not in self.parts:
            other = next(iter(self.parts.values()))
            raise other.error(
                f"needs {self.name}{ending}, which is missing; load the whole folder, and check that "
                f"{self.settings.path} belongs to these weights"
            )
        tensor = self.parts[ending]
        if tensor.dtype.name not in dtypes:
            raise self.disagreement(tensor, f"must be {' or '.join(dtypes)}, but is {tensor.dtype}")
        if shape is None:
            return tensor
        if _trimmed(tensor.shape) != _trimmed(shape):
            raise self.disagreement(
                tensor, f"must have shape {tuple(shape)} for {why}, but has {tensor.shape}"
            )
        return tensor.reshape(*shape)

    def matrix(self, ending: str, dtypes: Sequence[str], stacked: bool = False) -> Tensor:
        tensor = self.part(ending, dtypes)
        if len(tensor.shape) < 2 or (len(tensor.shape) > 2 and not stacked) or 0 in tensor.shape:
            raise self.disagreement(tensor, f"must be a matrix, but has shape {tensor.shape}")
        return tensor

    def tiles(self, ending: str, dtypes: Sequence[str], shape: Sequence[int], tile: Tile) -> Tensor:
        """A part with one value for each tile of a weight of the shape `[..., out, in]`."""
        *stack, outputs, inputs = shape
        height, width = tile[0] or outputs, tile[1] or inputs
        why = f"{outputs} outputs and {inputs} inputs in groups of {height} x {width}"
        return self.part(ending, dtypes, (*stack, -(-outputs // height), -(-inputs // width)), why)


def spread(tiles: np.ndarray, tile: Tile, layout: Layout) -> np.ndarray:
    """From a value for each tile to `[..., blocks, width]`."""
    tiles = tiles.swapaxes(-1, -2)
    if tile[0] != 1:
        tiles = tiles[..., np.arange(layout.outputs) // min(tile[0] or layout.outputs, layout.outputs)]
    return repack.padded(tiles, layout)


def needs_zero_points(values: np.ndarray, bits: int, symmetric: bool) -> bool:
    """All the layers of an asymmetric model do, so that they can be stacked and concatenated."""
    return not symmetric or bool((values != 2 ** (bits - 1)).any())


class Method(NamedTuple):
    """Parts are named by what follows the layer's name."""

    marks: tuple[str, ...]  # Parts that only a quantized layer has.
    others: tuple[str, ...]
    # One for each scheme that the config allows. It checks a layer's parts, and raises if they do not fit.
    schemes: Sequence[Callable[[Layer], Reader]]
    entry: str = ".weight"
