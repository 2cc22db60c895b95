"""The model in tests/data/model_of_0_1_0.safetensors. Run as a script with 0.1.0, it wrote that file."""

import sys

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from safetensors.flax import save_file

import jax_fmha

X = np.random.default_rng(0).normal(size=(2, 3, 16)).astype(np.float32)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(2, 16, 32, decode=False, rngs=rngs)
        self.mix = nnx.Einsum("btd,ndh->btnh", (2, 16, 12), (2, 12), rngs=rngs)
        self.up, self.head = nnx.Linear(24, 32, rngs=rngs), nnx.Linear(32, 4, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)

    def features(self, x):
        return self.mix(self.attention(x)).reshape(*x.shape[:-1], -1)

    def __call__(self, x):
        return self.head(self.dropout(self.up(self.features(x))))


def make_model(rngs):
    return jax_fmha.flax.quantize_model(
        Block(rngs),
        "nf4",
        filter=lambda path, layer: layer.out_features > 8,
        dtype=jnp.float16,
        lora_rank=2,
        rngs=rngs,
    )


def make_optimizer(model, wrt=nnx.LoRAParam):
    return nnx.Optimizer(model, optax.adam(0.1), wrt=wrt)


@nnx.jit
def step(model, optimizer):
    gradient = nnx.grad(lambda model: jnp.mean(model(X) ** 2), argnums=nnx.DiffState(0, optimizer.wrt))
    optimizer.update(model, gradient(model))


if __name__ == "__main__":
    model = make_model(nnx.Rngs(0))
    step(model, optimizer := make_optimizer(model))
    stored = jax_fmha.to_state_dict({"model": nnx.state(model), "optimizer": nnx.state(optimizer)})
    save_file(stored | {"features": model.features(X), "y": model(X)}, sys.argv[1])
