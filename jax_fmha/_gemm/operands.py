"""The operands and options of gemm's primitive: `row_scales * (a @ b) * column_scales + beta * c`.

Operands go by name, and all but `a` and `b` are optional. All have the result's rank, and apart from K they
broadcast to it. A scalar `alpha` is a `row_scales` of size 1.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha._core.backends import BackendOptions
from jax_fmha._core.sharding import Labels, Named

NAMES = "a", "b", "row_scales", "column_scales", "beta", "c"
K = "k"
FLOAT8 = "float8_e4m3fn", "float8_e5m2"


@dataclasses.dataclass(frozen=True)
class Options(BackendOptions):
    transpose_a: bool
    transpose_b: bool
    out_dtype: np.dtype

    def sizes(self, arrays: Mapping[str, Any]) -> tuple[int, int, int]:
        """M, N and K."""
        a, b = arrays["a"].shape, arrays["b"].shape
        return a[-2 + self.transpose_a], b[-1 - self.transpose_b], a[-1 - self.transpose_a]

    def labels(self, arrays: Mapping[str, Any]) -> dict[str, Labels]:
        """The axis labels of each operand, and of "result"."""
        own = dict.fromkeys((*NAMES, "result"), ("m", "n")) | {
            "a": (K, "m") if self.transpose_a else ("m", K),
            "b": ("n", K) if self.transpose_b else (K, "n"),
        }
        return {name: (*range(arrays["a"].ndim - 2), *labels) for name, labels in own.items()}

    def result_type(self, arrays: Mapping[str, Any]) -> jax.ShapeDtypeStruct:
        batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in arrays.values()))
        return jax.ShapeDtypeStruct((*batch, *self.sizes(arrays)[:2]), self.out_dtype)

    def epilogue_dtype(self, dtype: np.dtype) -> np.dtype:
        """The dtype of the scales and beta, in which the epilogue computes."""
        if self.out_dtype == jnp.int32:
            return self.out_dtype
        return np.dtype(np.float64 if dtype == jnp.float64 else np.float32)


def without_epilogue(arrays: Named, options: Options, dtype: np.dtype) -> tuple[Named, Options]:
    """For split-K, whose partial sums are added in `dtype` before the epilogue rounds them and adds c."""
    return {"a": arrays["a"], "b": arrays["b"]}, dataclasses.replace(options, out_dtype=dtype)
