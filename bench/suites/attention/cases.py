"""An attention problem: its shapes, its inputs and the work that it counts for."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bench.harness.race import Pass
from bench.suites.attention.variants import Mask, T5Bias
from jax_fmha._measure.arrays import noise

_USUAL_DTYPE = "bfloat16"


class Inputs(NamedTuple):
    query: Array
    key: Array
    value: Array
    d_output: Array
    bias: Array | None = None  # Dense, or T5's trained table.
    segment_ids: Array | None = None
    dropout_rng: Array | None = None

    @property
    def differentiable(self) -> tuple[Array, ...]:
        return self.query, self.key, self.value, *(() if self.bias is None else (self.bias,))

    @property
    def keywords(self) -> dict[str, Array]:
        """The arrays without a gradient that the case has, by their names in `jax_fmha.attention`."""
        arrays = {"segment_ids": self.segment_ids, "dropout_rng": self.dropout_rng}
        return {name: x for name, x in arrays.items() if x is not None}


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _keys_kept(mask: Mask, batch: int, length: int, causal: bool) -> Array:
    """How many keys each query sees."""
    b, p, j = jnp.indices((batch, length, length))
    return (mask.keeps(b, p, j) & ((j <= p) | (not causal))).sum(2)


@dataclasses.dataclass(frozen=True)
class Case:
    batch: int
    length: int
    query_heads: int
    key_heads: int
    head_dim: int
    causal: bool
    value_dim: int | None = None  # None means the head dim.
    dtype: str = _USUAL_DTYPE  # By name, so that a case can be written as JSON.
    label: str = ""
    fused_yardstick: bool = False  # Peers that store the scores are shown, but the speedup leaves them out.
    window: int | None = None  # The keys that a row sees up to its own, and from its own on if not causal.
    packing: float | None = None  # Rows hold documents, whose lengths are lognormal(packing, 1).
    softcap: float | None = None
    bias: bool = False  # One `[1, N, T, S]` for the whole batch, with its gradient in training.
    dropout_rate: float = 0.0
    alibi: bool = False
    t5: T5Bias | None = None
    mask: Mask | None = None  # May be combined with `causal`, but not with a window or packing.
    calls_a_dispatch: int = 1  # More than one, where the host might take as long over a call as the GPU.
    outpaced_peers: tuple[str, ...] = ()  # Left out: known to be far slower, and costly to compile.

    @property
    def output_dim(self) -> int:
        return self.value_dim or self.head_dim

    @property
    def name(self) -> str:
        parts = (
            self.label,
            self.dtype if self.dtype != _USUAL_DTYPE else "",
            f"H{self.head_dim}",
            f"Hv{self.output_dim}" if self.output_dim != self.head_dim else "",
            f"T{self.length}-B{self.batch}-N{self.query_heads}",
            f"K{self.key_heads}" if self.key_heads != self.query_heads else "",
            "causal" if self.causal else "full",
        )
        return "-".join(filter(None, parts))

    @property
    def params(self) -> dict[str, Any]:
        """For a result's row: the fields that are set, and the shape in words."""
        shape = (
            f"B{self.batch} T{self.length} N{self.query_heads}",
            f" K{self.key_heads}" if self.key_heads != self.query_heads else "",
            f" H{self.head_dim}" + (f" Hv{self.value_dim}" if self.value_dim else ""),
            ", causal" if self.causal else "",
            *(f", {x} {getattr(self, x)}" for x in ("window", "softcap", "dropout_rate") if getattr(self, x)),
            ", bias" if self.bias else "",
        )
        return {name: x for name, x in dataclasses.asdict(self).items() if x} | {"shape": "".join(shape)}

    @property
    def options(self) -> tuple[str, ...]:
        """What the case has beyond plain and causal attention."""
        names = ("window", "packing", "softcap", "bias", "dropout_rate", "alibi", "t5", "mask")
        return tuple(name for name in names if getattr(self, name))

    @property
    def local_window_size(self) -> tuple[int, int] | None:
        return (self.window - 1, 0 if self.causal else self.window - 1) if self.window else None

    def alibi_slopes(self) -> np.ndarray:
        return np.exp2(-8 * np.arange(1, self.query_heads + 1, dtype=np.float32) / self.query_heads)

    def document_bounds(self) -> np.ndarray:
        """Where each document starts in the flattened batch, and the last one ends. None crosses a row."""
        bounds = [np.arange(self.batch + 1) * self.length]
        if self.packing:
            lengths = np.random.default_rng(0).lognormal(self.packing, 1, (self.batch, self.length))
            ends = np.ceil(lengths).astype(int).cumsum(axis=1)
            bounds.append((bounds[0][:-1, None] + ends)[ends < self.length])
        return np.sort(np.concatenate(bounds)).astype(np.int32)

    def _document_of_each_token(self) -> np.ndarray:
        lengths = np.diff(self.document_bounds())
        return np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)

    def _visible_pairs(self) -> int:
        if self.mask:
            return int(np.asarray(_keys_kept(self.mask, self.batch, self.length, self.causal)).sum())
        bounds, documents = self.document_bounds(), self._document_of_each_token()
        rows = np.arange(len(documents))
        left, right = self.local_window_size or (self.length, 0 if self.causal else self.length)
        first = np.maximum(bounds[documents], rows - left)
        last = np.minimum(bounds[documents + 1] - 1, rows + right)
        return int((last - first + 1).sum())

    def flops(self, pass_: Pass) -> float:
        """Two matmuls forward and five more backward, over the visible pairs only."""
        forward = 2 * self._visible_pairs() * self.query_heads * (self.head_dim + self.output_dim)
        return forward * (3.5 if pass_ is Pass.TRAINING else 1.0)

    def inputs(self) -> Inputs:
        tokens = self.batch, self.length
        table = jnp.asarray(self.t5.table(self.query_heads)) if self.t5 and self.t5.is_trained else None
        return Inputs(
            query=noise(0, self.dtype, *tokens, self.query_heads, self.head_dim),
            key=noise(1, self.dtype, *tokens, self.key_heads, self.head_dim),
            value=noise(2, self.dtype, *tokens, self.key_heads, self.output_dim),
            d_output=noise(3, self.dtype, *tokens, self.query_heads, self.output_dim),
            bias=noise(4, self.dtype, 1, self.query_heads, self.length, self.length) if self.bias else table,
            segment_ids=jnp.asarray(self._document_of_each_token().reshape(tokens)) if self.packing else None,
            dropout_rng=jax.random.key(5) if self.dropout_rate else None,
        )
