"""The options of an attention call that are fixed when it is traced."""

import dataclasses
from typing import Literal

import jax

Implementation = Literal[
    "cuda",
    "xla",
    "cuda:sm90",
    "cuda:warp",
    "cuda:ampere",
    "cuda:tf32",
    "cuda:turing",
    "cuda:volta",
    "cuda:fma",
]


@dataclasses.dataclass(frozen=True)
class Options:
    """The one parameter of every attention primitive."""

    scale: float
    causal: bool
    precision: jax.lax.PrecisionLike
    reproducible: bool
    implementation: Implementation | None

    @property
    def needs_cuda(self) -> bool:
        return self.implementation not in (None, "xla")

    @property
    def forced(self) -> str:
        """The family or the atom that `implementation` names, or ""."""
        return (self.implementation or "").partition(":")[2]
