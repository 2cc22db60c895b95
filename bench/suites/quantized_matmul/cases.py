"""A product, its random operands, and the format of its weight."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bench.harness.chain import Plan, plan_chain
from bench.suites.attention.cases import noise

DTYPE = "float16"
_FIRST_WEIGHT_SEED = 1 << 20  # Beyond the activations' seeds.

Weight = Any  # In a contender's own encoding.


@dataclasses.dataclass(frozen=True)
class Format:
    name: str
    bits: int
    block_size: int


@dataclasses.dataclass(frozen=True)
class Shape:
    inputs: int
    outputs: int

    def weight(self, index: int) -> Array:
        return noise(_FIRST_WEIGHT_SEED + index, self.inputs * self.outputs, DTYPE).reshape(self.inputs, -1)


@dataclasses.dataclass(frozen=True)
class Product:
    shape: Shape
    rows: int
    # An unlisted neighbour shows whether the speed carries over to other sizes. The means leave it out.
    listed: bool = True

    @property
    def name(self) -> str:
        return f"{self.shape.inputs}x{self.shape.outputs}-M{self.rows}-{'listed' if self.listed else 'extra'}"

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.shape.inputs * self.shape.outputs

    @property
    def activation_bytes(self) -> int:
        """Of `x` and of the result."""
        return 2 * self.rows * (self.shape.inputs + self.shape.outputs)

    @property
    def x_type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.rows, self.shape.inputs), jnp.dtype(DTYPE))

    @property
    def result_type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.rows, self.shape.outputs), jnp.dtype(DTYPE))

    def plan(self, stored_bits: int, moved_bits: int) -> Plan:
        """The bits are for one value of the weight: as it is stored, and as memory traffic in one product."""
        values = self.shape.inputs * self.shape.outputs
        return plan_chain(values * stored_bits / 8, values * moved_bits / 8, self.flops)

    def x(self, index: int) -> Array:
        return noise(index, self.rows * self.shape.inputs, DTYPE).reshape(self.rows, -1)


@dataclasses.dataclass(frozen=True)
class QuantizedCase:
    format: Format
    product: Product

    @property
    def name(self) -> str:
        return f"{self.format.name}-{self.product.name}"
