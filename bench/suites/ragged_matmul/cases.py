"""A ragged matmul of `x [rows, K]` and experts `[G, K, N]`, its routing, and what a contender provides."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from bench.harness.chain import L2_BYTES, L2_OVERFLOWS, Plan, plan_chain
from bench.suites.quantized_matmul.cases import Encoding, Format, Weight
from jax_fmha._measure.arrays import noise

DTYPE = "bfloat16"
FORMAT = Format("int4", 4, 128)
_FIRST_WEIGHT_SEED = 1 << 20  # Beyond the activations' seeds.


@dataclasses.dataclass(frozen=True)
class Experts:
    count: int
    k: int
    n: int
    chosen: int  # By each token, which so has that many rows.

    @property
    def bytes_each(self) -> float:
        """In our format, which is the smallest."""
        return self.k * self.n * (FORMAT.bits / 8 + 4 / FORMAT.block_size)

    @property
    def stacks(self) -> int:
        """A chain takes this many in turn."""
        return math.ceil(L2_OVERFLOWS * L2_BYTES / (self.count * self.bytes_each))

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.count, self.k, self.n), DTYPE)

    def stack(self, index: int) -> Array:
        return noise(_FIRST_WEIGHT_SEED + index, DTYPE, *self.type.shape)


@dataclasses.dataclass(frozen=True)
class RaggedCase:
    experts: Experts
    rows: int
    listed: bool = True
    skewed: bool = False  # By Zipf's law. Otherwise all experts are equally likely.

    @property
    def name(self) -> str:
        kind = "skewed" if self.skewed else "listed" if self.listed else "extra"
        return f"{self.experts.count}x{self.experts.k}x{self.experts.n}-M{self.rows}-{kind}"

    def plan(self, bits: int, overhead: float) -> Plan:
        experts = self.experts
        read = min(self.rows, experts.count) * experts.bytes_each
        return plan_chain(read, read * bits / FORMAT.bits, 2 * self.rows * experts.k * experts.n, overhead)

    def x(self, index: int) -> Array:
        return noise(index, DTYPE, self.rows, self.experts.k)

    def group_sizes(self, index: int) -> np.ndarray:
        """For a chain's operand of that index."""
        count, chosen = self.experts.count, self.experts.chosen
        if self.rows == chosen:  # One token. Calls take a stack's experts in turn, so that none is in L2.
            turns = np.random.default_rng(0).permutation(count).reshape(-1, chosen)
            routes = turns[index // self.experts.stacks % len(turns)]
        else:  # The largest of the logits plus Gumbel noise are a draw without replacement.
            rng = np.random.default_rng(index)
            logits = -np.log1p(rng.permutation(count)) * self.skewed
            routes = np.argsort(logits + rng.gumbel(size=(self.rows // chosen, count)))[:, -chosen:]
        return np.bincount(routes.ravel(), minlength=count).astype(np.int32)


@dataclasses.dataclass(frozen=True)
class Contender:
    encoding: Encoding
    multiply: Callable[[Array, Weight, Array], Array]
    plan: Plan
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # For XLA.
