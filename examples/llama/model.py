"""The network, with its KV cache.

The blocks are a list and not a scanned stack, because before jax 0.11.1 XLA copies each layer's weights out
of a stack. Each piece is jitted, so a call outside `jit` compiles one block, however many there are.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

import jax_fmha
from examples.llama.config import Config
from examples.llama.experts import mix_experts
from examples.llama.layers import Builder, Quantization
from examples.llama.weights import Tensors, take_outputs

# The LM head's error goes straight into the logits, so it keeps 8 bits whatever the blocks have.
HEAD_FORMAT = "int8"

Attend = Callable[..., Array]  # Like `causal_attention`.
KeysAndValues = tuple[Array, Array]  # Each `[batch, size, key heads, head dim]`.


class Cache(NamedTuple):
    layers: list[KeysAndValues]
    length: Array  # How many positions are filled, in every sequence.


def causal_attention(query: Array, key: Array, value: Array, start: Array | None, **options: Any) -> Array:
    """With a `start`, the keys and values are a KV cache, and the first query has that position."""
    lengths = None if start is None else start + query.shape[1]
    return jax_fmha.attention(
        query, key, value, is_causal=True, query_offset=start, key_value_seq_lengths=lengths, **options
    )


def _apply_rope(x: Array, rotations: Array) -> Array:
    """Rotary position embedding (RoPE) of `[batch, length, heads, head dim]`."""
    cos, sin = rotations[:, None, :, None, None, :]
    # Without a concatenation, XLA rotates the keys in the kernel that writes them to the cache.
    halves = x.astype(jnp.float32).reshape(*x.shape[:-1], 2, -1)
    signed_sin = jnp.where(jnp.arange(2).reshape(1, 1, 1, 2, 1) == 0, -sin, sin)
    return (halves * cos + jnp.flip(halves, -2) * signed_sin).reshape(x.shape).astype(x.dtype)


class Block(nnx.Module):
    def __init__(self, config: Config, build: Builder, index: int) -> None:
        width, head_dim, epsilon = config.width, config.head_dim, config.norm_epsilon
        queries, keys = config.query_heads * head_dim, config.key_heads * head_dim
        qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        self.config = config
        self.attention_norm = build.norm("input_layernorm", width, epsilon)
        self.qkv = build.linear(width, qkv, config.attention_bias)
        self.query_norm = build.norm("self_attn.q_norm", head_dim, epsilon) if config.qk_norm else None
        self.key_norm = build.norm("self_attn.k_norm", head_dim, epsilon) if config.qk_norm else None
        self.precision = build.quantization.precision
        self.mix = build.linear(queries, {"self_attn.o_proj": width}, config.attention_bias)
        self.mlp_norm = build.norm("post_attention_layernorm", width, epsilon)

        self.experts = experts = config.experts if config.experts and config.experts.are_in(index) else None
        if experts:
            gate_up = dict.fromkeys(["mlp.experts.gate_proj", "mlp.experts.up_proj"], experts.width)
            # The router is small, and an error in it would choose other experts.
            self.router = build.quantizing(None).linear(width, {"mlp.gate": experts.count})
            self.gate_up = build.experts(experts.count, width, gate_up)
            self.down = build.experts(experts.count, experts.width, {"mlp.experts.down_proj": width})
        else:
            gate_up = dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], config.mlp_width)
            self.gate_up = build.linear(width, gate_up, config.mlp_bias)
            self.down = build.linear(config.mlp_width, {"mlp.down_proj": width}, config.mlp_bias)

    def _mlp(self, x: Array, *group_sizes: Array) -> Array:
        gate, up = jnp.split(self.gate_up(x, *group_sizes), 2, axis=-1)
        return self.down(jax.nn.silu(gate) * up, *group_sizes)

    def before_attention(self, x: Array, rotations: Array) -> tuple[Array, Array, Array]:
        """The query, key and value, each `[batch, length, heads, head dim]`."""
        config = self.config
        heads = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], -1, config.head_dim)
        query, key, value = jnp.split(heads, [config.query_heads, config.query_heads + config.key_heads], 2)
        if self.query_norm and self.key_norm:
            query, key = self.query_norm(query), self.key_norm(key)
        return _apply_rope(query, rotations), _apply_rope(key, rotations), value

    def after_attention(self, x: Array, attended: Array) -> Array:
        x += self.mix(attended.reshape(*x.shape[:2], -1))
        h = self.mlp_norm(x)
        return x + (mix_experts(h, self.router(h), self.experts, self._mlp) if self.experts else self._mlp(h))

    @functools.partial(jax.jit, static_argnames="attend", donate_argnames="cached")
    def __call__(
        self, x: Array, rotations: Array, cached: KeysAndValues | None, start: Array | None, attend: Attend
    ) -> tuple[Array, KeysAndValues | None]:
        query, key, value = self.before_attention(x, rotations)
        if cached is not None:
            assert start is not None
            key, value = cached = (
                jax.lax.dynamic_update_slice_in_dim(cached[0], key, start, axis=1),
                jax.lax.dynamic_update_slice_in_dim(cached[1], value, start, axis=1),
            )
        options = {"precision": self.precision} if self.precision else {}
        return self.after_attention(x, attend(query, key, value, start, **options)), cached


class Ends(nnx.Module):
    """The embedding, the final norm and the LM head."""

    def __init__(self, config: Config, build: Builder) -> None:
        self.config = config
        self.embedding = nnx.Variable(
            build.read("model.embed_tokens.weight", config.vocabulary, config.width)
        )
        self.norm = build.norm("model.norm", config.width, config.norm_epsilon)
        self.head = (
            None if config.tied_embeddings else build.linear(config.width, {"lm_head": config.vocabulary})
        )

    @property
    def dtype(self) -> jnp.dtype:
        assert self.norm.scale is not None
        return self.norm.scale.dtype

    @jax.jit
    def embed(self, tokens: Array, start: Array | None) -> tuple[Array, Array]:
        return self.embed_at(tokens, jnp.arange(tokens.shape[1]) + (0 if start is None else start))

    def embed_at(self, tokens: Array, positions: Array) -> tuple[Array, Array]:
        """The token embeddings, and RoPE's cosines and sines `[2, length, head dim / 2]`."""
        angles = jnp.outer(positions.astype(jnp.float32), jnp.asarray(self.config.rope_frequencies))
        # Without the barrier, XLA computes them again in every block.
        rotations = jax.lax.optimization_barrier(jnp.stack([jnp.cos(angles), jnp.sin(angles)]))
        rows = take_outputs(self.embedding.get_value(), tokens.ravel())
        if isinstance(rows, jax_fmha.QuantizedWeight):
            rows = jax_fmha.dequantize(rows, self.dtype).T
        return rows.reshape(*tokens.shape, -1), rotations

    @jax.jit
    def logits(self, x: Array) -> Array:
        x, embedding = self.norm(x), self.embedding.get_value()
        if self.head is not None:
            logits = self.head(x)
        elif isinstance(embedding, jax_fmha.QuantizedWeight):
            logits = jax_fmha.quantized_matmul(x, embedding)
        else:
            logits = jnp.inner(x, embedding)
        return logits.astype(jnp.float32)


class Llama(nnx.Module):
    """It computes in the dtype of the float `tensors`. The seed is for the adapters."""

    def __init__(
        self, config: Config, tensors: Tensors, quantization: Quantization | None = None, seed: int = 0
    ) -> None:
        self.config = config
        quantization, rngs = quantization or Quantization(), nnx.Rngs(seed)
        build = Builder(tensors, "", quantization, rngs)
        self.ends = Ends(config, build.quantizing(HEAD_FORMAT if quantization.format else None))
        self.blocks: nnx.List[Block] = nnx.List()
        for index in range(config.layers):
            block = Block(config, Builder(tensors, f"model.layers.{index}.", quantization, rngs), index)
            self.blocks.append(jax.block_until_ready(block))  # So the float weights are never all in memory.

    @property
    def dtype(self) -> jnp.dtype:
        return self.ends.dtype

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
