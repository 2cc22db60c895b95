"""A mixture of experts: each token goes through the few MLPs that a router chooses for it."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

import jax_fmha
from examples.llama.config import Experts
from examples.llama.weights import Weight


class RaggedLinear(nnx.Module):
    """A frozen linear layer for each expert, for rows that are sorted by expert."""

    def __init__(self, kernels: Weight, precision: Literal["8bit"] | None = None) -> None:
        self.kernels = nnx.Variable(kernels)  # [experts, in, out]
        self.precision = precision

    def __call__(self, rows: Array, group_sizes: Array) -> Array:
        kernels = self.kernels.get_value()
        if isinstance(kernels, jax_fmha.QuantizedWeight):
            return jax_fmha.quantized_ragged_dot(rows, kernels, group_sizes, precision=self.precision)
        return jax.lax.ragged_dot(rows, kernels, group_sizes)


def mix_experts(x: Array, logits: Array, experts: Experts, mlp: Callable[[Array, Array], Array]) -> Array:
    """`logits` are the router's, and `mlp` takes sorted rows and their group sizes. No token is dropped."""
    shares, chosen = jax.lax.top_k(jax.nn.softmax(logits.astype(jnp.float32)), experts.per_token)
    if experts.normalized:
        shares /= shares.sum(-1, keepdims=True)
    order = jnp.argsort(chosen.ravel())
    rows = x.reshape(-1, x.shape[-1])[order // experts.per_token]
    results = mlp(rows, jnp.bincount(chosen.ravel(), length=experts.count))
    by_token = results[jnp.argsort(order)].reshape(*chosen.shape, -1)
    return (by_token.astype(jnp.float32) * shares[..., None]).sum(-2).astype(x.dtype)
