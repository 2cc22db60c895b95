"""all-MiniLM-L6-v2, a sentence encoder, as a small nnx BERT with its published weights."""

import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"


def find(file):
    folder = os.environ.get("JAX_FMHA_TEST_MINILM")
    return str(Path(folder, file)) if folder else hf_hub_download(NAME, file)


def tokenize(sentences):
    """The ids `[sentences, longest]`, and a mask that is False on padding."""
    tokenizer = Tokenizer.from_file(find("tokenizer.json"))
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(sentences)
    return np.int32([e.ids for e in encodings]), np.bool_([e.attention_mask for e in encodings])


class Norm(nnx.Module):
    def __init__(self, weights, name, epsilon):
        self.scale, self.bias = (nnx.Param(weights[f"{name}.LayerNorm.{x}"]) for x in ("weight", "bias"))
        self.epsilon = epsilon

    def __call__(self, x):
        return (
            jax.nn.standardize(x.astype(jnp.float32), epsilon=self.epsilon) * self.scale[...] + self.bias[...]
        )


class Block(nnx.Module):
    def __init__(self, weights, config):
        def linear(name):
            kernel, bias = weights[f"{name}.weight"].T, weights[f"{name}.bias"]
            return nnx.Linear(
                *kernel.shape, kernel_init=lambda *_: kernel, bias_init=lambda *_: bias, rngs=nnx.Rngs(0)
            )

        self.query, self.key, self.value = (linear(f"attention.self.{x}") for x in ("query", "key", "value"))
        self.mix, self.up, self.down = (
            linear(f"{x}.dense") for x in ("attention.output", "intermediate", "output")
        )
        self.attention_norm = Norm(weights, "attention.output", config["layer_norm_eps"])
        self.output_norm = Norm(weights, "output", config["layer_norm_eps"])
        self.heads = config["num_attention_heads"]

    def __call__(self, x, mask):
        heads = (
            f(x).astype(jnp.float32).reshape(*mask.shape, self.heads, -1)
            for f in (self.query, self.key, self.value)
        )
        attended = jax.nn.dot_product_attention(*heads, mask=mask[:, None, None, :])
        x = self.attention_norm(x + self.mix(attended.reshape(x.shape)))
        return self.output_norm(x + self.down(jax.nn.gelu(self.up(x), approximate=False)))


class MiniLM(nnx.Module):
    """Its blocks are stacked and scanned, so that one is compiled."""

    def __init__(self):
        config, weights = (
            json.loads(Path(find("config.json")).read_text()),
            load_file(find("model.safetensors")),
        )
        self.words, self.positions, self.types = (
            nnx.Param(jnp.asarray(weights[f"embeddings.{x}_embeddings.weight"]))
            for x in ("word", "position", "token_type")
        )
        self.norm = Norm(weights, "embeddings", config["layer_norm_eps"])
        names = [
            key.removeprefix("encoder.layer.0.") for key in weights if key.startswith("encoder.layer.0.")
        ]
        layers = range(config["num_hidden_layers"])
        stacked = {
            name: jnp.asarray(np.stack([weights[f"encoder.layer.{i}.{name}"] for i in layers]))
            for name in names
        }
        self.blocks = nnx.vmap(lambda one: Block(one, config))(stacked)

    def __call__(self, ids, mask):
        """Unit vectors: the mean over each sentence's tokens."""
        x = self.norm(self.words[ids] + self.positions[: ids.shape[1]] + self.types[0])
        x = nnx.scan(lambda x, block: block(x, mask), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(
            x, self.blocks
        )
        total = jnp.sum(x, axis=1, where=mask[..., None])
        return total / jnp.linalg.norm(total, axis=-1, keepdims=True)
