"""The ways to serve a step. Tables and scales are arguments of the program, as in a server."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_fmha
from bench.harness.results import OURS
from bench.suites.kv_cache import DTYPE, PAGE_SIZE, attend_contiguous, shuffled_table
from bench.suites.served.cases import Step
from bench.suites.served.pools import FP8, Pool, PoolType


class Batch(NamedTuple):
    """What one call gets beside the pool and the lengths."""

    query: Array
    table: Array


@dataclasses.dataclass(frozen=True)
class Contender:
    """Unless it is `flat`, it makes a call for each of a step's runs. It gets their queries apart and leaves
    their outputs apart, its best case."""

    flat: bool = False
    page_size: int | None = PAGE_SIZE  # None for a contiguous cache, which takes a step of one run.
    dtype: str = DTYPE
    reproducible: bool = False
    implementation: str | None = None

    @property
    def name(self) -> str:
        words = [
            OURS,
            "flat" if self.flat else "paged" if self.page_size else "contiguous",
            self.page_size not in (None, PAGE_SIZE) and f"by {self.page_size}",
            {DTYPE: "", FP8: "fp8"}.get(self.dtype, self.dtype),
            self.reproducible and "reproducible",
            self.implementation,
        ]
        return " ".join(word for word in words if word)

    def is_causal(self, step: Step) -> bool:
        return True

    def _pages(self, step: Step) -> tuple[int, int]:
        """Their number in the pool, and their size. A contiguous cache has one for each request."""
        held = step.held_keys or step.longest
        size = self.page_size or held
        return len(step.requests) * math.ceil(held / size), size

    def pool_type(self, step: Step) -> PoolType:
        shape = math.prod(self._pages(step)), step.key_heads, step.head_dim
        return PoolType(shape, self.dtype, latent=step.value_dim is not None)

    def table(self, step: Step) -> np.ndarray:
        pages, size = self._pages(step)
        if not self.page_size:
            return np.arange(pages, dtype=np.int32)[:, None]
        return shuffled_table(len(step.requests), pages)[:, : math.ceil(step.longest / size)]

    def slots(self, step: Step) -> np.ndarray:
        """Where each position of each request lies in the pool."""
        size = self._pages(step)[1]
        page, row = np.divmod(np.arange(step.longest, dtype=np.int32), size)
        return self.table(step)[:, page] * size + row

    def batches(self, step: Step, query: Array) -> list[Batch]:
        table, starts = self.table(step), step.query_starts
        if self.flat:
            return [Batch(query, jnp.asarray(table))]

        def batch(run: slice) -> Batch:
            rows = query[starts[run.start] : starts[run.stop]]
            return Batch(rows.reshape(run.stop - run.start, -1, *query.shape[1:]), jnp.asarray(table[run]))

        return list(map(batch, step.runs))

    def serve(self, step: Step, batches: list[Batch], pool: Pool) -> list[Array]:
        """The calls of a chain share their lengths, as a model's layers do. Kernels read them at run time."""
        # In a compiled program this reshape copies nothing.
        key, value = jax.tree.map(lambda x: x.reshape(*self._pages(step), *x.shape[1:]), pool[:2])
        pages, runs = pool._replace(key=key, value=value), [slice(None)] if self.flat else step.runs
        return [
            self.attend(step, batch, jnp.asarray(step.lengths[run]), pages)
            for batch, run in zip(batches, runs, strict=True)
        ]

    def attend(self, step: Step, batch: Batch, lengths: Array, pages: Pool) -> Array:
        given = {
            "query_starts": step.query_starts if self.flat else None,
            "key_scale": pages.key_scale,
            "value_scale": pages.value_scale,
            "value_dim": step.value_dim,
            "reproducible": self.reproducible,
            "implementation": self.implementation,
        }
        options: dict[str, Any] = {name: x for name, x in given.items() if x is not None}
        query, table = batch
        if self.page_size:
            return jax_fmha.paged_attention(query, pages.key, pages.value, table, lengths, **options)
        assert pages.value is not None, "latents lie in pages"
        return attend_contiguous(query, pages.key, pages.value, lengths, **options)


@dataclasses.dataclass(frozen=True)
class JaxPeer(Contender):
    """For requests that are all alike. JAX's function cannot align a causal mask with the last key, so
    with fewer queries than keys it gets none."""

    page_size: None = None
    implementation: Literal["cudnn", "xla"] = "cudnn"

    @property
    def name(self) -> str:
        return self.implementation

    def is_causal(self, step: Step) -> bool:
        return step.requests[0].queries == step.longest

    def attend(self, step: Step, batch: Batch, lengths: Array, pages: Pool) -> Array:
        assert pages.value is not None
        return jax.nn.dot_product_attention(
            batch.query,
            pages.key,
            pages.value,
            is_causal=self.is_causal(step),
            implementation=self.implementation,
        )
