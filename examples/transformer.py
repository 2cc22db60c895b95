"""A small causal transformer over bytes, in Flax nnx."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

import jax_fmha.flax

VOCABULARY = 256

AttentionFn = Callable[..., Array]
MakeAttentionFn = Callable[[Array | None], AttentionFn]  # From a batch's segment ids.


def _our_attention_fn(segment_ids: Array | None) -> AttentionFn:
    return jax_fmha.flax.make_attention_fn(is_causal=True, segment_ids=segment_ids)


def _jax_attention_fn(implementation: Literal["xla", "cudnn"], segment_ids: Array | None) -> AttentionFn:
    # JAX's function has no segment ids, so it gets a dense mask.
    mask = None if segment_ids is None else segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    # The layer's other arguments can be ignored: it is given no mask and no dropout.
    return lambda query, key, value, **_: jax.nn.dot_product_attention(
        query, key, value, mask=mask, is_causal=True, implementation=implementation
    )


ATTENTION_FNS: dict[str, MakeAttentionFn] = {
    "ours": _our_attention_fn,
    "xla": functools.partial(_jax_attention_fn, "xla"),
    "cudnn": functools.partial(_jax_attention_fn, "cudnn"),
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


def positions_in_documents(segment_ids: Array) -> Array:
    """Position ids `[batch, length]` that restart at 0 wherever the segment id changes."""
    index = jax.lax.broadcasted_iota(jnp.int32, segment_ids.shape, 1)
    is_first = segment_ids != jnp.roll(segment_ids, 1, axis=1)
    return index - jax.lax.cummax(jnp.where(is_first, index, 0), axis=1)


def rotate(x: Array, positions: Array) -> Array:
    """Rotary position embedding (RoPE) of `[batch, length, heads, head_dim]`."""
    frequencies = 10_000.0 ** -jnp.linspace(0, 1, x.shape[-1] // 2, endpoint=False)
    angles = positions.astype(jnp.float32)[:, :, None, None] * frequencies[None, None, None]
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    cos, sin = (jnp.broadcast_to(f(angles), first.shape) for f in (jnp.cos, jnp.sin))
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], -1).astype(x.dtype)


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        width, dtype = config.width, config.dtype
        self.attention_norm = nnx.RMSNorm(width, dtype=dtype, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            config.heads, width, use_bias=False, decode=False, dtype=dtype, rngs=rngs
        )
        self.mlp_norm = nnx.RMSNorm(width, dtype=dtype, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, use_bias=False, dtype=dtype, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, use_bias=False, dtype=dtype, rngs=rngs)

    def __call__(self, x: Array, attention_fn: AttentionFn) -> Array:
        # Flax's layer cannot pass segment ids, so clone it with an `attention_fn` that holds this batch's.
        attention = nnx.clone(self.attention)
        attention.attention_fn = attention_fn
        x = x + attention(self.attention_norm(x))
        return x + self.down(jax.nn.gelu(self.up(self.mlp_norm(x))))


class Transformer(nnx.Module):
    def __init__(self, config: ModelConfig, make_attention_fn: MakeAttentionFn, rngs: nnx.Rngs) -> None:
        self.make_attention_fn = make_attention_fn
        width, dtype = config.width, config.dtype
        # A one-hot matmul: a lookup's gradient is a scatter-add, which is slow onto so few rows.
        self.embed = nnx.Linear(
            VOCABULARY,
            width,
            use_bias=False,
            kernel_init=nnx.initializers.normal(1.0),
            dtype=dtype,
            rngs=rngs,
        )
        self.blocks = nnx.List([Block(config, rngs) for _ in range(config.layers)])
        self.norm = nnx.RMSNorm(width, dtype=dtype, rngs=rngs)
        self.unembed = nnx.Linear(width, VOCABULARY, use_bias=False, dtype=dtype, rngs=rngs)

    def __call__(self, tokens: Array, segment_ids: Array | None = None) -> Array:
        """The logits of each position's next byte: `[batch, length]` to float32 `[batch, length, 256]`.

        A document, which is a run of equal `segment_ids`, gets the logits that it would get alone.
        """
        attend = self.make_attention_fn(segment_ids)
        positions = (
            jnp.arange(tokens.shape[1])[None] if segment_ids is None else positions_in_documents(segment_ids)
        )

        def rotary_attention_fn(query: Array, key: Array, value: Array, **options: Any) -> Array:
            return attend(rotate(query, positions), rotate(key, positions), value, **options)

        x = self.embed(jax.nn.one_hot(tokens.astype(jnp.int32), VOCABULARY))
        for block in self.blocks:
            x = block(x, rotary_attention_fn)
        return self.unembed(self.norm(x)).astype(jnp.float32)
