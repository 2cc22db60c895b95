"""A matmul of `x [M, K]` and a weight `[K, N]`, the weight's format, and what a contender provides."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from bench.harness.chain import Chain, Link, Plan, plan_chain
from jax_fmha._measure.arrays import noise

DTYPES = ("float16", "bfloat16")
_FIRST_WEIGHT_SEED = 1 << 20  # Beyond the activations' seeds.

Weight = Any  # In a contender's own encoding.


@dataclasses.dataclass(frozen=True)
class Format:
    name: str
    bits: int
    block_size: int
    stored_as: str | None = None  # What `quantize` calls it, if not by its name.


NF4, INT8 = Format("nf4", 4, 64), Format("int8", 8, 128)
FORMATS = (Format("dynamic8", 8, 64), NF4, INT8)


@dataclasses.dataclass(frozen=True)
class Matmul:
    m: int
    k: int
    n: int
    # An unlisted size shows whether the speed carries over to other sizes. The means leave it out.
    listed: bool = True
    dtype: str = "float16"
    gradient: bool = False  # That of x, whose input is the result's gradient `[M, N]`.
    precision: Literal["8bit"] | None = None  # Of ours.

    @property
    def name(self) -> str:
        kind = "gradient" if self.gradient else "listed" if self.listed else "extra"
        return f"{self.k}x{self.n}-M{self.m}-{self.dtype}-{kind}"

    @property
    def x_type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.m, self.n if self.gradient else self.k), self.dtype)

    @property
    def result_type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.m, self.k if self.gradient else self.n), self.dtype)

    def link(self, multiply: Link) -> Link:
        def pull_back(d_result: Array, weight: Weight) -> Array:
            x = jnp.zeros((self.m, self.k), d_result.dtype)  # The forward pass is unused, and so dropped.
            return jax.vjp(lambda x: multiply(x, weight), x)[1](d_result)[0]

        return pull_back if self.gradient else multiply

    def plan(self, stored_bits: int, moved_bits: int) -> Plan:
        """The bits are for one value of the weight: as it is stored, and as memory traffic in one matmul."""
        values = self.k * self.n
        return plan_chain(values * stored_bits / 8, values * moved_bits / 8, 2 * self.m * values)

    def x(self, index: int) -> Array:
        return noise(index, self.dtype, *self.x_type.shape)

    def weight(self, index: int) -> Array:
        return noise(_FIRST_WEIGHT_SEED + index, self.dtype, self.k, self.n)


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
    encode: Callable[[Array], Weight]  # From 16-bit `[..., K, N]`.
    decode: Callable[[Weight], Array]  # To float32 `[..., K, N]`.


@dataclasses.dataclass(frozen=True)
class Contender:
    encoding: Encoding
    prepare: Callable[[Matmul], Chain]
    encode_x: Callable[[Array], Array] = jnp.asarray  # Before the timing.
