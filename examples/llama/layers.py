"""Makes layers of a checkpoint's tensors."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

import jax_fmha.flax
from examples.llama import weights
from examples.llama.experts import RaggedLinear
from examples.llama.weights import Tensors, Weight
from jax_fmha import QuantizedWeight

Layer = Callable[..., Array]


@dataclasses.dataclass(frozen=True)
class Quantization:
    format: str | None = None  # For float weights, which None leaves alone.
    block_size: int | Literal["auto"] | None = "auto"
    lora_rank: int = 0  # For quantized linear layers, but not for experts.
    precision: Literal["8bit"] | None = None  # Of the blocks' attention, and of their quantized matmuls.


class SideBySide(nnx.Module):
    """Layers that could not be fused."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = nnx.List(layers)

    def __call__(self, *inputs: Array) -> Array:
        return jnp.concatenate([layer(*inputs) for layer in self.layers], -1)


@dataclasses.dataclass(frozen=True)
class Builder:
    tensors: Tensors
    prefix: str
    quantization: Quantization
    rngs: nnx.Rngs

    def quantizing(self, format: str | None) -> "Builder":
        """One with another format, no adapters and the usual precision."""
        return dataclasses.replace(self, quantization=Quantization(format, self.quantization.block_size))

    def read(self, name: str, *shape: int) -> Weight:
        return self.tensors(self.prefix + name, shape)

    def _vector(self, name: str, size: int) -> Array:
        return jnp.asarray(self.read(name, size))

    def norm(self, name: str, size: int, epsilon: float) -> nnx.RMSNorm:
        scale = self._vector(f"{name}.weight", size)
        return nnx.RMSNorm(size, epsilon=epsilon, scale_init=lambda *_: scale, rngs=nnx.Rngs(0))

    def linear(self, inputs: int, outputs: dict[str, int], use_bias: bool = False) -> Layer:
        """The named layers as one, with their outputs in a row."""
        kernels = self._kernels((), inputs, outputs)
        biases: Sequence[Array | None] = [None] * len(kernels)
        if use_bias:
            bias = jnp.concatenate([self._vector(f"{name}.bias", n) for name, n in outputs.items()])
            biases = jnp.split(bias, np.cumsum([kernel.shape[-1] for kernel in kernels[:-1]], dtype=int))
        return _as_one([self._linear(*both) for both in zip(kernels, biases, strict=True)])

    def experts(self, count: int, inputs: int, outputs: dict[str, int]) -> Layer:
        """Like `linear`, for stacks of experts."""
        return _as_one(
            [
                RaggedLinear(kernel, self.quantization.precision)
                for kernel in self._kernels((count,), inputs, outputs)
            ]
        )

    def _kernels(self, stack: tuple[int, ...], inputs: int, outputs: dict[str, int]) -> list[Weight]:
        """`[..., in, out]`. Neighbours are fused if they can be, since one wide matmul beats several."""
        fused: list[Weight] = []
        for name, n in outputs.items():
            weight = self.read(f"{name}.weight", *stack, n, inputs)
            if fused and (both := weights.concatenate(fused[-1], weight)) is not None:
                fused[-1] = both
            else:
                fused.append(weight)
        return [x if isinstance(x, QuantizedWeight) else self._from_floats(x.mT) for x in fused]

    def _from_floats(self, kernel: Array) -> Weight:
        format, block_size = self.quantization.format, self.quantization.block_size
        return jax_fmha.quantize(kernel, format, block_size=block_size) if format else kernel

    def _linear(self, kernel: Weight, bias: Array | None) -> Layer:
        if isinstance(kernel, QuantizedWeight):
            rank, precision = self.quantization.lora_rank, self.quantization.precision
            return jax_fmha.flax.QuantizedLinear.from_weight(
                kernel, bias, lora_rank=rank, precision=precision, rngs=self.rngs
            )
        return nnx.Linear(
            *kernel.shape,
            use_bias=bias is not None,
            kernel_init=lambda *_: kernel,
            bias_init=lambda *_: bias,
            rngs=nnx.Rngs(0),
        )


def _as_one(layers: Sequence[Layer]) -> Layer:
    return layers[0] if len(layers) == 1 else SideBySide(layers)
