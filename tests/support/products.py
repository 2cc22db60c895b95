"""Quantized products to test, everything that can compute them, and the accuracy rule for them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jax_fmha
from tests.quantized.weights import random_weight
from tests.support.backends import poisoned

# The atoms that take 16-bit values.
FORCED = ("warp", "ampere", "turing", "volta", "fma")
FORMATS = ("dynamic8", "nf4", "fp4", "int8", "int4", "uint8", "uint4", "flat4", "flat8")
FORMATS += "fp8", "mxfp4", "nvfp4", "int4+zeros", "int8+zeros+order"


@dataclasses.dataclass(frozen=True)
class Product:
    tokens: int
    inputs: int
    outputs: int
    # "flat4" and "flat8" are imported blocks of the flattened weight, with a random table. A "+" adds arrays,
    # as in `random_weight`.
    format: str = "nf4"
    block_size: int | None = 64
    dtype: str = "float16"
    bias: str | None = None  # Its dtype.
    weight_dtype: str = "float32"
    seed: int = 0

    def __str__(self):
        sizes = f"{self.tokens}x{self.inputs}x{self.outputs}"
        return f"{sizes}-{self.format}-{self.block_size}-{self.dtype}-{self.seed}"

    def weight(self, rng):
        if "+" in self.format:
            sizes = self.inputs, self.outputs
            return random_weight(self.format, *sizes, block_size=self.block_size, seed=self.seed)
        if not self.format.startswith("flat"):
            # Sizes that vary down and across, so that a scale from the wrong place shows.
            sizes = rng.uniform(0.3, 1, (self.inputs, 1)) * rng.uniform(0.3, 1, self.outputs)
            values = (rng.standard_normal(sizes.shape) + 0.5) * sizes
            block_size = "auto" if self.format in ("mxfp4", "nvfp4") else self.block_size
            return jax_fmha.quantize(values.astype(self.weight_dtype), self.format, block_size=block_size)
        bits, size = int(self.format[-1]), self.inputs * self.outputs
        codes = rng.integers(0, 256, -(-size * bits // 8), np.uint8)
        scales = rng.uniform(0.001, 0.01, -(-size // self.block_size)).astype(np.float32)
        table = 100 * rng.standard_normal(2**bits)
        return jax_fmha.QuantizedWeight.from_flat_blocks(
            codes, scales, table, shape=(self.outputs, self.inputs), block_size=self.block_size
        )

    def operands(self):
        """x, the weight, the bias, and y's cotangent."""
        rng = np.random.default_rng(self.seed)
        x, d_y = (
            rng.standard_normal((self.tokens, n)).astype(self.dtype) for n in (self.inputs, self.outputs)
        )
        bias = self.bias and (8 * rng.standard_normal(self.outputs)).astype(self.bias)
        return x, self.weight(rng), bias, d_y


def _fitted(case, forced):
    return dataclasses.replace(case, dtype="float16") if forced in ("turing", "volta") else case


def both_passes(implementation, *operands):
    """y and the gradient of x."""

    def run(x, weight, bias, d_y):
        y, pull_back = jax.vjp(
            lambda x: jax_fmha.quantized_matmul(x, weight, bias, implementation=implementation), x
        )
        return y, *pull_back(d_y)

    return jax.device_get(jax.jit(run)(*jax.device_get(operands)))


class UnderJax:
    """The public function, with one value of `implementation`."""

    def __init__(self, implementation):
        self.implementation = implementation

    def fit(self, case):
        """The case as this back end can run it, and the back end to run it."""
        return _fitted(case, self.implementation.partition(":")[2]), self

    def run(self, x, *others):
        with poisoned() as calls:
            results = both_passes(self.implementation, x, *others)
        assert len(calls) == (0 if self.implementation == "xla" else 2)
        return results


class OnStandIn:
    """The warp kernel on the host, with one of `FORCED`."""

    def __init__(self, standin, forced):
        self.standin, self.forced = standin, forced

    def fit(self, case):
        return _fitted(case, self.forced), self

    def run(self, *operands):
        with self.standin.as_gpu() as calls:
            results = both_passes(f"cuda:{self.forced}", *operands)
        assert len(calls) == 2
        return results


def decoded(weight):
    return np.asarray(jax_fmha.dequantize(weight, jnp.float32), np.float64)


def violation(got, x, weight, bias=None):
    """How `got` breaks the rule, if it does: twice the plain formula's largest error, plus one rounding."""
    wide, bias = x.astype(np.float64), 0 if bias is None else bias.astype(np.float64)
    want = wide @ weight + bias
    if (got.shape, got.dtype) != (want.shape, x.dtype):
        return f"is {got.dtype}{got.shape}"
    plain = (wide @ weight.astype(x.dtype).astype(np.float64) + bias).astype(x.dtype)
    error, plain_error = (np.abs(y.astype(np.float64) - want).max() for y in (got, plain))
    allowed = 2 * plain_error + float(jnp.finfo(x.dtype).eps) / 2 * np.abs(want).max()
    return None if error <= allowed else f"error {error:.3g}, allowed {allowed:.3g}"


def violations(backend, x, weight, bias, d_y):
    y, d_x = backend.run(x, weight, bias, d_y)
    found = {"y": violation(y, x, decoded(weight), bias), "d_x": violation(d_x, d_y, decoded(weight).T)}
    return {name: text for name, text in found.items() if text}
