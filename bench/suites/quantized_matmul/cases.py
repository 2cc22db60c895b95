"""A matmul of `x [M, K]` and a weight `[K, N]`, the weight's format, and what a contender provides."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bench.harness.arrays import noise
from bench.harness.chain import Chain, Plan, plan_chain

DTYPE = "float16"
_FIRST_WEIGHT_SEED = 1 << 20  # Beyond the activations' seeds.

Weight = Any  # In a contender's own encoding.


@dataclasses.dataclass(frozen=True)
class Format:
    name: str
    bits: int
    block_size: int


FORMATS = (Format("dynamic8", 8, 64), Format("nf4", 4, 64), Format("int8", 8, 128))


def array_type(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.dtype(DTYPE))


@dataclasses.dataclass(frozen=True)
class Matmul:
    m: int
    k: int
    n: int
    # An unlisted size shows whether the speed carries over to other sizes. The means leave it out.
    listed: bool = True

    @property
    def name(self) -> str:
        return f"{self.k}x{self.n}-M{self.m}-{'listed' if self.listed else 'extra'}"

    def plan(self, stored_bits: int, moved_bits: int) -> Plan:
        """The bits are for one value of the weight: as it is stored, and as memory traffic in one matmul."""
        values = self.k * self.n
        return plan_chain(values * stored_bits / 8, values * moved_bits / 8, 2 * self.m * values)

    def x(self, index: int) -> Array:
        return noise(index, DTYPE, self.m, self.k)

    def weight(self, index: int) -> Array:
        return noise(_FIRST_WEIGHT_SEED + index, DTYPE, self.k, self.n)


@dataclasses.dataclass(frozen=True)
class QuantizedCase:
    format: Format
    matmul: Matmul

    @property
    def name(self) -> str:
        return f"{self.format.name}-{self.matmul.name}"


@dataclasses.dataclass(frozen=True)
class Encoding:
    bits: int  # For one value, without the scales.
    encode: Callable[[Array], Weight]  # From float16 `[K, N]`.
    decode: Callable[[Weight], Array]  # To float32 `[K, N]`.


@dataclasses.dataclass(frozen=True)
class Contender:
    encoding: Encoding
    prepare: Callable[[Matmul], Chain]
