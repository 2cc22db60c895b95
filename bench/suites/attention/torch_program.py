"""One of PyTorch's fused kernels, on the same memory as the JAX contenders."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import torch
from jax import Array
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.suites.attention.cases import Case, Inputs, Pass
from bench.suites.attention.programs import Runner


def wait_for_torch() -> None:
    """Waiting for the whole device would ruin a CUDA graph that XLA is recording on another thread."""
    torch.cuda.current_stream().synchronize()


def to_jax(tensors: Sequence[torch.Tensor]) -> list[Array]:
    """The tensors must be contiguous."""
    wait_for_torch()
    # Passed flat: an axis of size 1 can have any stride, which JAX would take for another layout.
    return jax.block_until_ready([jnp.from_dlpack(x.flatten()).reshape(*x.shape) for x in tensors])


def torch_runner(
    attend: Callable[..., torch.Tensor],
    case: Case,
    pass_: Pass,
    inputs: Inputs,
    *,
    context: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext,
    always_requires_grad: bool = False,
) -> Runner:
    """`attend` gets `Inputs.differentiable` by position, in PyTorch's order of axes."""
    training = pass_ is Pass.TRAINING

    def swapped(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        # PyTorch wants heads before length. These are views, and its kernel reads them in place.
        return [*(x.transpose(1, 2) for x in tensors[:4]), *tensors[4:]]

    arrays = jax.block_until_ready((inputs.d_output, *inputs.differentiable))
    d_output, *operands = swapped([torch.from_dlpack(x) for x in arrays])
    operands = [x.detach().requires_grad_(training or always_requires_grad) for x in operands]

    def call() -> tuple[torch.Tensor, ...]:
        output = attend(*operands)
        return (output, *torch.autograd.grad(output, operands, d_output)) if training else (output,)

    def results() -> list[Array]:
        with context():
            tensors = [x.detach().contiguous() for x in swapped(call())]
        return to_jax(tensors)

    def repeat(dispatches: int) -> None:
        with context():
            for _ in range(dispatches * case.calls_a_dispatch):
                call()
        wait_for_torch()

    return Runner(results, repeat)


@dataclasses.dataclass(frozen=True)
class TorchProgram:
    backend: SDPBackend
    case: Case
    pass_: Pass

    def bind(self, inputs: Inputs) -> Runner:
        attend = functools.partial(
            torch.nn.functional.scaled_dot_product_attention,
            is_causal=self.case.causal,
            dropout_p=self.case.dropout_rate,
            enable_gqa=self.case.key_heads != self.case.query_heads,
        )
        return torch_runner(attend, self.case, self.pass_, inputs, context=lambda: sdpa_kernel(self.backend))
