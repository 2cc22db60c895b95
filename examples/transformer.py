"""A small causal transformer over bytes, in Flax nnx."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

import jax_fmha.flax

VOCABULARY = 256


def _jax_attention_fn(implementation: Literal["xla", "cudnn"]) -> Callable[..., Array]:
    # The layer's other arguments can go: this model has no mask and no dropout.
    return lambda query, key, value, **_: jax.nn.dot_product_attention(
        query, key, value, is_causal=True, implementation=implementation
    )


ATTENTION_FNS = {
    "ours": jax_fmha.flax.make_attention_fn(is_causal=True),
    "xla": _jax_attention_fn("xla"),
    "cudnn": _jax_attention_fn("cudnn"),
}


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    layers: int
    heads: int
    head_dim: int
    dtype: str  # Of the activations; parameters are float32.

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


def rotate(x: Array) -> Array:
    """Rotary position embedding of `[..., length, heads, head_dim]`."""
    length, _, head_dim = x.shape[-3:]
    frequencies = 10_000.0 ** -jnp.linspace(0, 1, head_dim // 2, endpoint=False)
    angles = jnp.outer(jnp.arange(length, dtype=jnp.float32), frequencies)[:, None]
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    cos, sin = (jnp.broadcast_to(f(angles), first.shape) for f in (jnp.cos, jnp.sin))
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], -1).astype(x.dtype)


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, attention_fn: Callable[..., Array], rngs: nnx.Rngs) -> None:
        def rotary_attention_fn(query: Array, key: Array, value: Array, **options: Any) -> Array:
            return attention_fn(rotate(query), rotate(key), value, **options)

        width, dtype = config.width, config.dtype
        self.attention_norm = nnx.RMSNorm(width, dtype=dtype, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            config.heads,
            width,
            attention_fn=rotary_attention_fn,
            use_bias=False,
            decode=False,
            dtype=dtype,
            rngs=rngs,
        )
        self.mlp_norm = nnx.RMSNorm(width, dtype=dtype, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, use_bias=False, dtype=dtype, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, use_bias=False, dtype=dtype, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = x + self.attention(self.attention_norm(x))
        return x + self.down(jax.nn.gelu(self.up(self.mlp_norm(x))))


class Transformer(nnx.Module):
    def __init__(self, config: ModelConfig, attention_fn: Callable[..., Array], rngs: nnx.Rngs) -> None:
        width, dtype = config.width, config.dtype
        # A product with one-hot rows: a lookup's gradient is a scatter, which is slow onto so few rows.
        self.embed = nnx.Linear(
            VOCABULARY,
            width,
            use_bias=False,
            kernel_init=nnx.initializers.normal(1.0),
            dtype=dtype,
            rngs=rngs,
        )
        self.blocks = nnx.Sequential(*(Block(config, attention_fn, rngs) for _ in range(config.layers)))
        self.norm = nnx.RMSNorm(width, dtype=dtype, rngs=rngs)
        self.unembed = nnx.Linear(width, VOCABULARY, use_bias=False, dtype=dtype, rngs=rngs)

    def __call__(self, tokens: Array) -> Array:
        """The logits of each position's next byte: `[..., length]` to float32 `[..., length, 256]`."""
        x = self.blocks(self.embed(jax.nn.one_hot(tokens.astype(jnp.int32), VOCABULARY)))
        return self.unembed(self.norm(x)).astype(jnp.float32)
