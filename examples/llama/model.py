"""The network, with its KV cache.

The blocks are a list and not a scanned stack, because before jax 0.11.1 XLA copies each layer's weights out
of a stack. Each piece is jitted, so a call outside `jit` compiles one block, however many there are.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

import jax_fmha.flax
from examples.llama.config import Config

# The LM head's error goes straight into the logits, so it keeps 8 bits whatever the blocks have.
HEAD_FORMAT = "int8"

Tensors = Callable[[str, tuple[int, ...]], Array]  # Loads a checkpoint's tensor by name and expected shape.
Attend = Callable[[Array, Array, Array, Array | None], Array]  # Like `causal_attention`.
KeysAndValues = tuple[Array, Array]  # Each `[batch, size, key heads, head dim]`.


@dataclasses.dataclass(frozen=True)
class Quantization:
    format: str
    block_size: int = 64
    lora_rank: int = 0


class Cache(NamedTuple):
    layers: list[KeysAndValues]
    length: Array  # How many positions are filled, in every sequence.


def causal_attention(query: Array, key: Array, value: Array, start: Array | None) -> Array:
    """With a `start`, the keys and values are a KV cache, and the first query has that position."""
    lengths = None if start is None else start + query.shape[1]
    return jax_fmha.attention(
        query, key, value, is_causal=True, query_offset=start, key_value_seq_lengths=lengths
    )


def _apply_rope(x: Array, rotations: Array) -> Array:
    """Rotary position embedding (RoPE) of `[batch, length, heads, head dim]`."""
    cos, sin = rotations[:, None, :, None, None, :]
    # Without a concatenation, XLA rotates the keys in the kernel that writes them to the cache.
    halves = x.astype(jnp.float32).reshape(*x.shape[:-1], 2, -1)
    signed_sin = jnp.where(jnp.arange(2).reshape(1, 1, 1, 2, 1) == 0, -sin, sin)
    return (halves * cos + jnp.flip(halves, -2) * signed_sin).reshape(x.shape).astype(x.dtype)


def _linear(tensors: Tensors, inputs: int, outputs: dict[str, int], use_bias: bool) -> nnx.Linear:
    """Fuses the checkpoint's named layers into one, since one wide matmul is faster than several."""
    kernel = jnp.concatenate([tensors(f"{name}.weight", (n, inputs)) for name, n in outputs.items()]).T
    return nnx.Linear(
        *kernel.shape,
        use_bias=use_bias,
        kernel_init=lambda *_: kernel,
        bias_init=lambda *_: jnp.concatenate([tensors(f"{name}.bias", (n,)) for name, n in outputs.items()]),
        rngs=nnx.Rngs(0),
    )


def _norm(tensors: Tensors, name: str, config: Config) -> nnx.RMSNorm:
    scale = tensors(f"{name}.weight", (config.width,))
    return nnx.RMSNorm(
        config.width, epsilon=config.norm_epsilon, scale_init=lambda *_: scale, rngs=nnx.Rngs(0)
    )


class Block(nnx.Module):
    def __init__(self, config: Config, tensors: Tensors, index: int) -> None:
        def own(name: str, shape: tuple[int, ...]) -> Array:
            return tensors(f"model.layers.{index}.{name}", shape)

        width, mlp_width = config.width, config.mlp_width
        queries, keys = config.query_heads * config.head_dim, config.key_heads * config.head_dim
        qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        gate_up = {"mlp.gate_proj": mlp_width, "mlp.up_proj": mlp_width}
        self.config = config
        self.attention_norm = _norm(own, "input_layernorm", config)
        self.qkv = _linear(own, width, qkv, config.attention_bias)
        self.mix = _linear(own, queries, {"self_attn.o_proj": width}, config.attention_bias)
        self.mlp_norm = _norm(own, "post_attention_layernorm", config)
        self.gate_up = _linear(own, width, gate_up, config.mlp_bias)
        self.down = _linear(own, mlp_width, {"mlp.down_proj": width}, config.mlp_bias)

    @functools.partial(jax.jit, static_argnames="attend", donate_argnames="cached")
    def __call__(
        self, x: Array, rotations: Array, cached: KeysAndValues | None, start: Array | None, attend: Attend
    ) -> tuple[Array, KeysAndValues | None]:
        config = self.config
        heads = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], -1, config.head_dim)
        query, key, value = jnp.split(heads, [config.query_heads, config.query_heads + config.key_heads], 2)
        query, key = _apply_rope(query, rotations), _apply_rope(key, rotations)
        if cached is not None:
            assert start is not None
            key, value = cached = (
                jax.lax.dynamic_update_slice_in_dim(cached[0], key, start, axis=1),
                jax.lax.dynamic_update_slice_in_dim(cached[1], value, start, axis=1),
            )
        x += self.mix(attend(query, key, value, start).reshape(*x.shape[:2], -1))
        gate, up = jnp.split(self.gate_up(self.mlp_norm(x)), 2, axis=-1)
        return x + self.down(jax.nn.silu(gate) * up), cached


class Ends(nnx.Module):
    """The embedding, the final norm and the LM head."""

    def __init__(self, config: Config, tensors: Tensors) -> None:
        self.config = config
        self.embedding = nnx.Param(tensors("model.embed_tokens.weight", (config.vocabulary, config.width)))
        self.norm = _norm(tensors, "model.norm", config)
        untied = not config.tied_embeddings
        self.head = _linear(tensors, config.width, {"lm_head": config.vocabulary}, False) if untied else None

    @jax.jit
    def embed(self, tokens: Array, start: Array | None) -> tuple[Array, Array]:
        """The token embeddings, and RoPE's cosines and sines `[2, length, head dim / 2]`."""
        positions = jnp.arange(tokens.shape[1]) + (0 if start is None else start)
        angles = jnp.outer(positions.astype(jnp.float32), jnp.asarray(self.config.rope_frequencies))
        # Without the barrier, XLA computes them again in every block.
        rotations = jax.lax.optimization_barrier(jnp.stack([jnp.cos(angles), jnp.sin(angles)]))
        return self.embedding[...][tokens], rotations

    @jax.jit
    def logits(self, x: Array) -> Array:
        x = self.norm(x)
        logits = jnp.inner(x, self.embedding[...]) if self.head is None else self.head(x)
        return logits.astype(jnp.float32)


class Llama(nnx.Module):
    """It computes in the dtype of `tensors`. The seed is for the adapters."""

    def __init__(
        self, config: Config, tensors: Tensors, quantization: Quantization | None = None, seed: int = 0
    ) -> None:
        self.config = config
        self.ends = Ends(config, tensors)
        if quantization and not config.tied_embeddings:
            jax_fmha.flax.quantize_model(self.ends, HEAD_FORMAT, block_size=quantization.block_size)
        self.blocks: nnx.List[Block] = nnx.List()
        rngs = nnx.Rngs(seed)
        for index in range(config.layers):
            block = Block(config, tensors, index)
            if quantization:  # Block by block, so that the float weights are never all in memory.
                jax_fmha.flax.quantize_model(block, **dataclasses.asdict(quantization), rngs=rngs)
            self.blocks.append(jax.block_until_ready(block))

    @property
    def dtype(self) -> jnp.dtype:
        return self.ends.embedding.dtype

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in jax.tree.leaves(self))

    def empty_cache(self, batch: int, size: int, spare: int = 0) -> Cache:
        """The `spare` slots are for steps whose results are dropped, so they may exceed the context."""
        self.config.check_context(size)
        shape = batch, size + spare, self.config.key_heads, self.config.head_dim
        layers = [(jnp.zeros(shape, self.dtype), jnp.zeros(shape, self.dtype)) for _ in self.blocks]
        return Cache(layers, jnp.int32(0))

    def __call__(self, tokens: Array) -> Array:
        """The logits of each position's next token: `[batch, length]` to `[batch, length, vocabulary]`."""
        x, rotations = self.ends.embed(tokens, None)
        for block in self.blocks:
            x, _ = block(x, rotations, None, None, causal_attention)
        return self.ends.logits(x)

    def extend(self, tokens: Array, cache: Cache, attend: Attend = causal_attention) -> tuple[Array, Cache]:
        """The logits `[batch, vocabulary]` after `tokens`, and the updated cache. The old one is donated.

        The length is not known while tracing, so overflowing the cache gives NaN rather than an error.
        """
        x, rotations = self.ends.embed(tokens, cache.length)
        x = jnp.where(cache.length + tokens.shape[1] <= cache.layers[0][0].shape[1], x, jnp.nan)
        layers = []
        for block, cached in zip(self.blocks, cache.layers, strict=True):
            x, cached = block(x, rotations, cached, cache.length, attend)
            layers.append(cached)
        return self.ends.logits(x[:, -1]), Cache(layers, cache.length + tokens.shape[1])
