"""The transformer in Keras 3."""

import os
from typing import Any

os.environ["KERAS_BACKEND"] = "jax"  # Keras reads it when it is imported.

import jax
import keras
from jax import Array
from keras import layers

from bench.suites.frameworks.training import VOCABULARY, Config, Model


def transformer(config: Config) -> keras.Model:
    keras.utils.set_random_seed(0)
    dtype = config.dtype if config.dtype == "float32" else f"mixed_{config.dtype}"
    tokens = keras.Input((config.length,), dtype="int32")
    x = layers.Embedding(VOCABULARY, config.width, dtype=dtype)(tokens)
    for _ in range(config.layers):
        normed = layers.LayerNormalization(dtype=dtype)(x)
        attention = layers.MultiHeadAttention(
            config.heads, config.head_dim, dropout=config.dropout, dtype=dtype
        )
        x += attention(normed, normed, use_causal_mask=True)
        hidden = layers.Dense(4 * config.width, "gelu", dtype=dtype)(
            layers.LayerNormalization(dtype=dtype)(x)
        )
        x += layers.Dense(config.width, dtype=dtype)(hidden)
    return keras.Model(
        tokens, layers.Dense(VOCABULARY, dtype=dtype)(layers.LayerNormalization(dtype=dtype)(x))
    )


def build(config: Config) -> Model:
    model = transformer(config)

    def logits(parameters: Any, tokens: Array, key: Array) -> Array:
        # The only other variables are the states of the dropout layers' generators.
        seeds = jax.random.key_data(jax.random.split(key, len(model.non_trainable_variables)))
        return model.stateless_call(parameters, list(seeds), tokens, training=True)[0]

    return Model([variable.value for variable in model.trainable_variables], logits)
