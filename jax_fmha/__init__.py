"""Fused attention for JAX."""

from jax_fmha import flax
from jax_fmha._attention.api import attention
from jax_fmha._attention.explain import Explanation, explain

__all__ = ["Explanation", "attention", "explain", "flax"]
