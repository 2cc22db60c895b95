"""bitsandbytes, on the same source weights and activations as the JAX contenders."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import bitsandbytes  # type: ignore[import-not-found, unused-ignore]
import jax
import jax.numpy as jnp
import torch
from jax import Array

from bench.harness.chain import Plan
from bench.harness.race import Skip
from bench.harness.torch_interop import to_jax, wait_for_torch
from bench.suites.quantized_matmul.cases import Contender, Encoding, Format, Matmul, Weight
from jax_fmha._measure.timing import Runner


@dataclasses.dataclass(frozen=True)
class _GraphChain:
    """One lap is one CUDA graph, as under XLA."""

    multiply: Callable[[torch.Tensor, Weight], torch.Tensor]
    plan: Plan
    temporary_bytes: None = None

    def bind(self, xs: Sequence[Array], weights: Sequence[Weight]) -> Runner:
        operands = list(zip(map(torch.from_dlpack, jax.block_until_ready(xs)), weights, strict=True))
        self.multiply(*operands[0])  # cuBLAS cannot start up during a capture.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            outputs = [self.multiply(*operands[i % len(operands)]) for i in range(self.plan.length)]

        def repeat(calls: int) -> None:
            for _ in range(calls * self.plan.laps):
                graph.replay()
            wait_for_torch()

        def results() -> list[Array]:
            repeat(1)
            return to_jax(outputs)

        return Runner(results, repeat)


def _multiply_nf4(x: torch.Tensor, weight: Weight) -> torch.Tensor:
    codes, state = weight
    return bitsandbytes.matmul_4bit(x, codes.t(), quant_state=state)


def _multiply_dynamic8(x: torch.Tensor, weight: Weight) -> torch.Tensor:
    # It has no fused matmul for this format.
    return torch.nn.functional.linear(x, bitsandbytes.functional.dequantize_blockwise(*weight))


@functools.cache
def contender(format: Format) -> Contender:
    functional = bitsandbytes.functional
    if format.name == "nf4":
        quantize = functools.partial(functional.quantize_4bit, quant_type="nf4")
        dequantize, multiply = functional.dequantize_4bit, _multiply_nf4
    elif format.name == "dynamic8":
        quantize = functional.quantize_blockwise
        dequantize, multiply = functional.dequantize_blockwise, _multiply_dynamic8
    else:
        raise Skip(f"it has no matmul of 16-bit activations and {format.name} blocks")

    def encode(source: Array) -> Weight:
        weight = quantize(
            torch.from_dlpack(source.block_until_ready()).T.contiguous(), blocksize=format.block_size
        )
        wait_for_torch()  # JAX may reuse the source's memory as soon as this returns.
        return weight

    def decode(weight: Weight) -> Array:
        return to_jax([dequantize(*weight)])[0].T.astype(jnp.float32)

    def prepare(matmul: Matmul) -> _GraphChain:
        if matmul.gradient:
            raise Skip("only its forward pass is raced")
        # Seen in 0.51.0. The fault ends the CUDA context, and so every later case.
        if format.name == "nf4" and matmul.n % 2:
            raise Skip("its 4-bit kernel faults on an odd N")
        return _GraphChain(multiply, matmul.plan(format.bits, format.bits))

    return Contender(Encoding(format.bits, encode, decode), prepare)
