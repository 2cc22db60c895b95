"""The suites. To add one, define a `Suite` in a module here, named as in `SUITES` but in capitals."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # Or whoever imports the recipes would need matplotlib.
    from bench.harness.suite import Suite

# Each suite's module and purpose.
SUITES = {
    "dense": ("throughput", "speed of plain and causal attention, forward and training"),
    "warp": ("throughput", "the dense cases with the mma.sync kernels, against FlashAttention-2"),
    "shapes": ("throughput", "speed at the head dims and lengths of real models"),
    "float32": ("throughput", "speed of float32 attention, which multiplies in TF32"),
    "options": ("throughput", "speed with packing, a window, a softcap, a bias and dropout"),
    "training": ("training", "time and memory of scanned layers, jvp, wide heads and short sequences"),
    "functions": ("functions", "score_mod and mask_mod, against the built-in options and flex_attention"),
    "reproducible": ("throughput", "what reproducible=True adds to the time of training"),
    "attention8": ("eight_bit.attention", 'speed of attention with precision="8bit", against FP8 cuDNN'),
    "decode": ("decode", "speed of attention over a KV cache: contiguous, paged and partly filled"),
    "serving": ("serving", "time of a server's steps: mixed batches, 8-bit pools, MLA and top-k keys"),
    "quantized": ("quantized", "speed of matmuls with quantized weights, against 16-bit ones"),
    "imported": ("imported", "time of matmuls with the weights of checkpoints, against nf4 and int8"),
    "w8a8": ("eight_bit.matmuls", 'speed of matmuls with precision="8bit", against bfloat16 and FP8 cuBLAS'),
    "dispatch": ("dispatch", "time of chains of small calls that Python dispatches once a step"),
    "experts": ("experts", "speed of quantized_ragged_dot, against Tokamax and jax.lax.ragged_dot"),
    "gemm": ("gemm", "speed of the dense GEMM for each dtype, against XLA's"),
    "startup": ("startup", "time of a kernel's first call, cold and from the disk cache"),
    "memory": ("memory", "temporary memory of training at long lengths"),
    "model": ("model", "step time and loss of the example transformer"),
    "override": (
        "frameworks.race",
        "step time of Keras, Equinox, linen and nnx transformers under override()",
    ),
    "llama": ("llama", "time of a Llama-3-8B-shaped model's decoding step, quantized and in 16 bits"),
    "prefill": (
        "eight_bit.prefill",
        'time of its prefill of 4,096 tokens with precision="8bit", and in 16 bits',
    ),
}


def load_suite(name: str) -> "Suite":
    """Imported on demand, because only some suites need Flax."""
    return getattr(importlib.import_module(f"{__name__}.{SUITES[name][0]}"), name.upper())
