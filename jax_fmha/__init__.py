"""Fused attention for JAX."""

from jax_fmha import flax
from jax_fmha._attention.api import attention

__all__ = ["attention", "flax"]
