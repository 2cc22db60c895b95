"""A problem to hold a back end to the accuracy rule."""

import dataclasses
import math
import zlib

import jax.numpy as jnp
import numpy as np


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

    def __str__(self):
        changed = [f for f in dataclasses.fields(self)[4:] if getattr(self, f.name) != f.default]
        extras = "".join(f"-{f.name}={getattr(self, f.name)}" for f in changed).replace(" ", "")
        return f"{self.queries}x{self.keys}x{self.head_dim}-{self.dtype}{extras}"

    @property
    def seed(self):
        return zlib.crc32(str(self).encode())

    @property
    def multiplications(self):
        """In the forward pass, with rows padded to tiles and the scores repeated for each slice."""
        dims = self.head_dim + (self.value_dim or self.head_dim)
        pairs = max(self.queries, 64) * max(self.keys, 64)
        return math.prod(self.batch) * self.heads[0] * pairs * dims * max(dims // 512, 1)

    def inputs(self):
        """Query, key, value, and the gradients of the output and the residual."""
        rng = np.random.default_rng(self.seed)
        rows, columns = (*self.batch, self.queries, self.heads[0]), (*self.batch, self.keys, self.heads[1])
        value_dim = self.value_dim or self.head_dim
        shapes = (
            (*rows, self.head_dim),
            (*columns, self.head_dim),
            (*columns, value_dim),
            (*rows, value_dim),
        )
        arrays = [rng.standard_normal(shape, np.float32).astype(jnp.dtype(self.dtype)) for shape in shapes]
        return [*arrays, rng.standard_normal(rows, np.float32) * np.float32(self.residual_gradient)]
