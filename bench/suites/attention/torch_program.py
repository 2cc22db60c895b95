"""PyTorch's fused kernels, on the same memory as the JAX contenders."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import torch
from jax import Array
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.harness.race import Pass, Skip
from bench.harness.torch_interop import to_jax, wait_for_torch
from bench.suites.attention.cases import Case, Inputs
from bench.suites.attention.programs import require_16_bits, require_only
from jax_fmha._measure.timing import Runner


@dataclasses.dataclass(frozen=True)
class TorchProgram:
    # From a device to the function that gets `Inputs.differentiable`.
    make_attend: Callable[[torch.device], Callable[..., torch.Tensor]]
    case: Case
    pass_: Pass
    context: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext
    always_requires_grad: bool = False
    heads_first: bool = True  # PyTorch's own functions want heads before length.

    def bind(self, inputs: Inputs) -> Runner:
        attend = self.make_attend(torch.from_dlpack(inputs.query).device)
        training = self.pass_ is Pass.TRAINING

        def swapped(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            if not self.heads_first:
                return list(tensors)
            # These are views, and PyTorch's kernels read them in place.
            return [*(x.transpose(1, 2) for x in tensors[:4]), *tensors[4:]]

        arrays = jax.block_until_ready((inputs.d_output, *inputs.differentiable))
        d_output, *operands = swapped([torch.from_dlpack(x) for x in arrays])
        operands = [x.detach().requires_grad_(training or self.always_requires_grad) for x in operands]

        def call() -> tuple[torch.Tensor, ...]:
            output = attend(*operands)
            return (output, *torch.autograd.grad(output, operands, d_output)) if training else (output,)

        def results() -> list[Array]:
            with self.context():
                tensors = [x.detach().contiguous() for x in swapped(call())]
            return to_jax(tensors)

        def repeat(dispatches: int) -> None:
            with self.context():
                for _ in range(dispatches * self.case.calls_a_dispatch):
                    call()
            wait_for_torch()

        return Runner(results, repeat)


def _sdpa(backend: SDPBackend, case: Case, pass_: Pass) -> TorchProgram:
    require_only(case, "dropout_rate")
    attend = functools.partial(
        torch.nn.functional.scaled_dot_product_attention,
        is_causal=case.causal,
        dropout_p=case.dropout_rate,
        enable_gqa=case.key_heads != case.query_heads,
    )
    return TorchProgram(lambda device: attend, case, pass_, context=lambda: sdpa_kernel(backend))


def fa2(case: Case, pass_: Pass) -> TorchProgram:
    # PyTorch's own refusal says only that it has no kernel.
    require_16_bits(case)
    if case.head_dim != case.output_dim or case.head_dim > 256:
        raise Skip("it needs one head dim for keys and values, of 256 at most")
    return _sdpa(SDPBackend.FLASH_ATTENTION, case, pass_)


def efficient(case: Case, pass_: Pass) -> TorchProgram:
    if case.key_heads != case.query_heads:
        raise Skip("it does not take grouped query heads")
    return _sdpa(SDPBackend.EFFICIENT_ATTENTION, case, pass_)
