"""One of PyTorch's fused kernels, on the same memory as the JAX contenders."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import torch
from jax import Array
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.cases import Case, Inputs, Pass
from bench.programs import Runner


def to_jax(tensors: Sequence[torch.Tensor]) -> list[Array]:
    """The tensors must be contiguous."""
    torch.cuda.synchronize()
    # Passed flat: an axis of size 1 can have any stride, which JAX would take for another layout.
    return jax.block_until_ready([jnp.from_dlpack(x.flatten()).reshape(*x.shape) for x in tensors])


@dataclasses.dataclass(frozen=True)
class TorchProgram:
    backend: SDPBackend
    case: Case
    pass_: Pass

    def bind(self, inputs: Inputs) -> Runner:
        training = self.pass_ is Pass.TRAINING
        # PyTorch wants heads before length. These are views, and its kernel reads them in place.
        arrays = jax.block_until_ready((inputs.query, inputs.key, inputs.value, inputs.d_output))
        *operands, d_output = (torch.from_dlpack(x).transpose(1, 2) for x in arrays)
        operands = [x.detach().requires_grad_(training) for x in operands]
        options = {
            "is_causal": self.case.causal,
            "dropout_p": self.case.dropout_rate,
            "enable_gqa": self.case.key_heads != self.case.query_heads,
        }

        def call() -> tuple[torch.Tensor, ...]:
            output = torch.nn.functional.scaled_dot_product_attention(*operands, **options)
            return (output, *torch.autograd.grad(output, operands, d_output)) if training else (output,)

        def results() -> list[Array]:
            with sdpa_kernel(self.backend):
                tensors = [x.detach().transpose(1, 2).contiguous() for x in call()]
            return to_jax(tensors)

        def repeat(dispatches: int) -> None:
            with sdpa_kernel(self.backend):
                for _ in range(dispatches * self.case.calls_a_dispatch):
                    call()
            torch.cuda.synchronize()

        return Runner(results, repeat)
