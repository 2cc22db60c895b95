"""What the PyTorch peers share. Importing it without a GPU skips the peer."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import torch
from jax import Array

from bench.harness.race import Skip

if not torch.cuda.is_available():
    raise Skip("PyTorch finds no GPU")


def wait_for_torch() -> None:
    """Waiting for the whole device would ruin a CUDA graph that XLA is recording on another thread."""
    torch.cuda.current_stream().synchronize()


def to_jax(tensors: Sequence[torch.Tensor]) -> list[Array]:
    """The tensors must be contiguous."""
    wait_for_torch()
    # Passed flat: an axis of size 1 can have any stride, which JAX would take for another layout.
    return jax.block_until_ready([jnp.from_dlpack(x.flatten()).reshape(*x.shape) for x in tensors])
