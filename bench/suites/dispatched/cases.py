"""Steps of many small calls, each of which feeds the next."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bench.suites.quantized_matmul.cases import Encoding, Weight

Call = Callable[..., Array]  # A matmul or attention.
Layer = Callable[[Call, Array, Sequence[Weight]], Array]

_GATE_GAIN = 1.85  # Restores the deviation that a sigmoid of unit noise takes away.


@dataclasses.dataclass(frozen=True, eq=False)
class Contender:
    encoding: Encoding
    call: Call
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # For XLA.


def one_call(call: Call, x: Array, operands: Sequence[Weight]) -> Array:
    return call(x, *operands)


def llama_layer(multiply: Call, x: Array, weights: Sequence[Weight]) -> Array:
    """Only the matmuls. The gate is a sigmoid: with no norms, SiLU would square the scale in each layer."""
    qkv, output, gate_and_up, down = weights
    x = multiply(multiply(x, qkv)[:, : x.shape[1]], output)
    gate, up = jnp.split(multiply(x, gate_and_up), 2, axis=-1)
    return multiply(_GATE_GAIN * jax.nn.sigmoid(gate) * up, down)


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    label: str
    field: Mapping[str, Contender]
    dtype: str
    x_shape: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]  # Of a layer's operands.
    layers: int
    layer: Layer = one_call
    reference: Call = jnp.dot
    shared: bool = False  # All layers have the same operands.
    has_state: bool = False  # x is donated, and the result is the next step's x.

    @property
    def name(self) -> str:
        return f"{self.label}{'-shared' * self.shared}-{self.dtype}"

    def through(self, layer: Callable[[Array, Any], Array], x: Array, operands: Sequence[Any]) -> Array:
        for index in range(self.layers):
            x = layer(x, operands[0 if self.shared else index])
        if self.has_state:  # Normalized, so that it stays finite over any number of steps.
            return (x * jax.lax.rsqrt(jnp.square(x.astype(jnp.float32)).mean())).astype(x.dtype)
        return x

    def function(self, call: Call) -> Callable[[Array, Sequence[Any]], Array]:
        layer = jax.jit(lambda x, operands: self.layer(call, x, operands))  # Traced once.
        return lambda x, operands: self.through(layer, x, operands)
