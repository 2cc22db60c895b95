"""A problem to hold a back end to the accuracy rule."""

import dataclasses
import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np

from tests.support import arrays
from tests.support.attention import functions


@dataclasses.dataclass(frozen=True)
class Case:
    queries: int
    keys: int
    head_dim: int = 64
    dtype: str = "bfloat16"
    is_causal: bool = False
    heads: tuple[int, int] = (2, 2)
    batch: tuple[int, ...] = (2,)
    value_dim: int | None = None
    scale: float | None = None
    reproducible: bool = False
    residual_gradient: bool = False
    precision: str = "highest"  # For float32; anything else allows TF32.
    bias: str | None = None  # The axes that it is not broadcast on, as in `arrays.shape_with`.
    bias_dtype: str | None = None  # The inputs' by default.
    mask: str | None = None  # Likewise.
    lengths: str = ""  # Whose are given: "q", "k" or "qk".
    window: int | tuple[int, int] | None = None
    offset: int | str = 0  # "each" draws one for each example.
    segments: str | None = None  # A kind of `arrays.segment_ids`.
    softcap: float | None = None
    alibi: bool = False
    sinks: bool = False
    dropout: float = 0.0
    broadcast_dropout: bool = False
    gradients: tuple[str, ...] = (
        "bias",
        "sinks",
        "scale",
    )  # The options to differentiate by, if they are given.
    mods: str | int | None = None  # As `functions.functions` takes it. Float tables are differentiated by.
    traced_scale: bool = False
    more_biases: tuple[tuple[str, str], ...] = ()  # The axes and dtype of each. `bias` is then a tuple.
    # These say how the call is made, and change no input or result; see `calls.as_called`.
    layout: str = "BTNH"
    qkv: bool = False
    traced_window: str = ""  # Which sides: "l", "r" or "lr".
    max_score: bool = False  # Whether that result is asked for too.

    def __str__(self):
        changed = [f for f in dataclasses.fields(self)[4:] if getattr(self, f.name) != f.default]
        extras = "".join(f"-{f.name}={getattr(self, f.name)}" for f in changed).replace(" ", "")
        return f"{self.queries}x{self.keys}x{self.head_dim}-{self.dtype}{extras}"

    @property
    def seed(self):
        plain = dataclasses.replace(self, layout="BTNH", qkv=False, traced_window="", max_score=False)
        return zlib.crc32(str(plain).encode())

    @property
    def multiplications(self):
        """In the forward pass, with rows padded to tiles and the scores repeated for each slice."""
        dims = self.head_dim + (self.value_dim or self.head_dim)
        pairs = max(self.queries, 64) * max(self.keys, 64)
        return math.prod(self.batch) * self.heads[0] * pairs * dims * max(dims // 512, 1)

    def _lengths(self):
        rng = np.random.default_rng([self.seed, 1])
        sides = ("q", self.queries), ("k", self.keys)
        return [arrays.lengths(rng, self.batch, size) if x in self.lengths else None for x, size in sides]

    def _padding(self):
        """Which queries and which keys lie past their lengths."""
        sides = zip(self._lengths(), (self.queries, self.keys), strict=True)
        return [np.broadcast_to(arrays.past(lengths, size), (*self.batch, size)) for lengths, size in sides]

    def inputs(self):
        """Query, key, value, and the gradients of the output and the residual. Padding holds NaN."""
        rng = np.random.default_rng(self.seed)
        rows, columns = (*self.batch, self.queries, self.heads[0]), (*self.batch, self.keys, self.heads[1])
        value_dim = self.value_dim or self.head_dim
        shapes = (
            (*rows, self.head_dim),
            (*columns, self.head_dim),
            (*columns, value_dim),
            (*rows, value_dim),
        )
        found = [rng.standard_normal(shape, np.float32).astype(jnp.dtype(self.dtype)) for shape in shapes]
        found.append(rng.standard_normal(rows, np.float32) * np.float32(self.residual_gradient))
        queries, keys = self._padding()
        for x, padding in zip(found, (queries, keys, keys, queries, queries), strict=True):
            x[padding] = np.nan
        return found

    def _shape(self, axes):
        return arrays.shape_with(axes, self.batch, self.heads[0], self.queries, self.keys)

    def _bias(self, rng, axes, dtype):
        """NaN wherever it is read only past a length."""
        shape, (queries, keys) = self._shape(axes), self._padding()
        padding = queries[..., None, :, None] | keys[..., None, None, :]
        sizes = (1,) * (padding.ndim - len(shape)) + shape
        unread = padding.all(tuple(axis for axis, size in enumerate(sizes) if size == 1), keepdims=True)
        bias = np.where(unread, np.nan, rng.standard_normal(sizes, np.float32))
        return bias.reshape(shape).astype(jnp.dtype(dtype or self.dtype))

    def options(self):
        """The keywords of `attention` that decide its results."""
        rng, heads, dtype = np.random.default_rng([self.seed, 2]), self.heads[0], jnp.dtype(self.dtype)
        found = dict(zip(("query_seq_lengths", "key_value_seq_lengths"), self._lengths(), strict=True))
        found |= {"scale": self.scale, "is_causal": self.is_causal, "softcap": self.softcap}
        found |= {"local_window_size": self.window, "query_offset": self.offset}
        if self.traced_scale:
            found["scale"] = np.asarray(self.head_dim**-0.5 if self.scale is None else self.scale, np.float32)
        if self.offset == "each":
            ends = -(self.queries // 3), self.keys - self.queries // 2
            found["query_offset"] = np.asarray(rng.integers(min(ends), max(ends) + 1, self.batch), np.int32)
        if self.bias is not None:
            found["bias"] = self._bias(rng, self.bias, self.bias_dtype)
        if self.more_biases:
            found["bias"] = found["bias"], *(self._bias(rng, *each) for each in self.more_biases)
        if self.mask is not None:
            found["mask"] = np.asarray(arrays.mask(rng, self._shape(self.mask)))
        if self.segments:
            pair = arrays.segment_ids(rng, self.segments, self.batch, self.queries, self.keys)
            found["segment_ids"] = pair[0] if self.queries == self.keys else pair
        if self.alibi:
            found["alibi_slopes"] = (2.0 ** rng.uniform(-8, -3, heads)).astype(dtype)
        if self.sinks:
            found["sinks"] = rng.normal(1, 2, heads).astype(dtype)
        if self.dropout:
            key = (jax.random.key if self.seed % 2 else jax.random.PRNGKey)(self.seed % 2**31)
            found |= {"dropout_rate": self.dropout, "dropout_rng": key}
            found["broadcast_dropout"] = self.broadcast_dropout
        if self.mods is not None:
            found |= functions.functions(self.mods) | functions.tables(rng, self.batch, heads, self.keys)
        return {name: x for name, x in found.items() if x is not None}
