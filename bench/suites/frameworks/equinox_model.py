"""The transformer in Equinox, whose layers take one example."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from bench.suites.frameworks.training import VOCABULARY, Config, Model


class Block(eqx.Module):
    attention_norm: eqx.nn.LayerNorm
    attention: eqx.nn.MultiheadAttention
    norm: eqx.nn.LayerNorm
    mlp: eqx.nn.MLP

    def __init__(self, config: Config, key: Array) -> None:
        width, keys = config.width, jax.random.split(key)
        self.attention_norm, self.norm = eqx.nn.LayerNorm(width), eqx.nn.LayerNorm(width)
        self.attention = eqx.nn.MultiheadAttention(config.heads, width, dropout_p=config.dropout, key=keys[0])
        self.mlp = eqx.nn.MLP(width, width, 4 * width, 1, jax.nn.gelu, key=keys[1])

    def __call__(self, x: Array, key: Array) -> Array:
        normed = jax.vmap(self.attention_norm)(x)
        x += self.attention(normed, normed, normed, jnp.tri(len(x), dtype=bool), key=key)
        return x + jax.vmap(self.mlp)(jax.vmap(self.norm)(x))


class Transformer(eqx.Module):
    embedding: eqx.nn.Embedding
    blocks: list[Block]
    norm: eqx.nn.LayerNorm
    head: eqx.nn.Linear

    def __init__(self, config: Config, key: Array) -> None:
        first, *others, last = jax.random.split(key, config.layers + 2)
        self.embedding = eqx.nn.Embedding(VOCABULARY, config.width, key=first)
        self.blocks = [Block(config, key) for key in others]
        self.norm = eqx.nn.LayerNorm(config.width)
        self.head = eqx.nn.Linear(config.width, VOCABULARY, key=last)

    def __call__(self, tokens: Array, key: Array) -> Array:
        x = jax.vmap(self.embedding)(tokens)
        for index, block in enumerate(self.blocks):
            x = block(x, jax.random.fold_in(key, index))
        return jax.vmap(self.head)(jax.vmap(self.norm)(x))


def build(config: Config) -> Model:
    parameters, rest = eqx.partition(Transformer(config, jax.random.key(0)), eqx.is_array)

    def logits(parameters: Any, tokens: Array, key: Array) -> Array:
        model = eqx.combine(jax.tree.map(lambda x: x.astype(config.dtype), parameters), rest)
        return jax.vmap(model)(tokens, jax.random.split(key, len(tokens)))

    return Model(parameters, logits)
