"""Adapters for Flax's linen and nnx layers."""

from jax_fmha.flax._attention import attention_fn, make_attention_fn

__all__ = ["attention_fn", "make_attention_fn"]
