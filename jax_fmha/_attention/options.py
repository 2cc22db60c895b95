"""The options of an attention call that are fixed when it is traced."""

import dataclasses
from typing import Literal

import jax

Implementation = Literal["cuda", "xla"]


@dataclasses.dataclass(frozen=True)
class Options:
    """The one parameter of every attention primitive."""

    scale: float
    causal: bool
    precision: jax.lax.PrecisionLike
    reproducible: bool
    implementation: Implementation | None
