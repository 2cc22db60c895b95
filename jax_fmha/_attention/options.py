"""The options of an attention call that are fixed when it is traced."""

import dataclasses

from jax_fmha._backends import BackendOptions


@dataclasses.dataclass(frozen=True)
class Options(BackendOptions):
    """The one parameter of every attention primitive."""

    scale: float
    causal: bool
    reproducible: bool
