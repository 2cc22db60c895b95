"""The transformer in Flax's linen."""

import jax
import jax.numpy as jnp
from flax import linen
from jax import Array

from bench.suites.frameworks.training import VOCABULARY, Config, Model


class Transformer(linen.Module):
    config: Config

    @linen.compact
    def __call__(self, tokens: Array) -> Array:
        config, dtype = self.config, self.config.dtype
        x = linen.Embed(VOCABULARY, config.width, dtype=dtype)(tokens)
        mask = linen.make_causal_mask(tokens)
        for _ in range(config.layers):
            attention = linen.MultiHeadDotProductAttention(config.heads, dtype, dropout_rate=config.dropout)
            x += attention(linen.LayerNorm(dtype=dtype)(x), mask=mask, deterministic=False)
            hidden = linen.Dense(4 * config.width, dtype=dtype)(linen.LayerNorm(dtype=dtype)(x))
            x += linen.Dense(config.width, dtype=dtype)(jax.nn.gelu(hidden))
        return linen.Dense(VOCABULARY, dtype=dtype)(linen.LayerNorm(dtype=dtype)(x))


def build(config: Config) -> Model:
    model = Transformer(config)
    return Model(
        jax.jit(model.init)(jax.random.key(0), jnp.zeros((1, 1), jnp.int32)),
        lambda parameters, tokens, key: model.apply(parameters, tokens, rngs={"dropout": key}),
    )
