"""The transformer in Flax's nnx."""

import jax
from flax import nnx
from jax import Array

from bench.suites.frameworks.training import VOCABULARY, Config, Model


class Block(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        width, dtype = config.width, config.dtype
        self.attention_norm = nnx.LayerNorm(width, dtype=dtype, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            config.heads, width, dtype=dtype, dropout_rate=config.dropout, keep_rngs=False, rngs=rngs
        )
        self.norm = nnx.LayerNorm(width, dtype=dtype, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, dtype=dtype, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, dtype=dtype, rngs=rngs)

    def __call__(self, x: Array, rngs: nnx.Rngs) -> Array:
        x += self.attention(
            self.attention_norm(x), is_causal=True, decode=False, deterministic=False, rngs=rngs
        )
        return x + self.down(jax.nn.gelu(self.up(self.norm(x))))


class Transformer(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.embedding = nnx.Embed(VOCABULARY, config.width, dtype=config.dtype, rngs=rngs)
        self.blocks = nnx.List([Block(config, rngs) for _ in range(config.layers)])
        self.norm = nnx.LayerNorm(config.width, dtype=config.dtype, rngs=rngs)
        self.head = nnx.Linear(config.width, VOCABULARY, dtype=config.dtype, rngs=rngs)

    def __call__(self, tokens: Array, rngs: nnx.Rngs) -> Array:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, rngs)
        return self.head(self.norm(x))


def build(config: Config) -> Model:
    graph, parameters = nnx.split(Transformer(config, nnx.Rngs(0)))
    return Model(
        parameters, lambda parameters, tokens, key: nnx.merge(graph, parameters)(tokens, nnx.Rngs(key))
    )
