"""Runs the model on flat batches, over a paged KV cache that is updated in place."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import jax_fmha
from examples.llama.decoding import jit_step, sample
from examples.llama.model import Block, Llama
from examples.serving.pages import Pages
from examples.serving.scheduler import Batch

Pools = tuple[Array, Array]  # A layer's keys and values, each `[pages, page size, key heads, head dim]`.


def empty_cache(model: Llama, pages: Pages, dtype: DTypeLike) -> list[Pools]:
    shape = pages.count, pages.size, model.config.key_heads, model.config.head_dim
    return [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in model.blocks]


@functools.partial(jax.jit, donate_argnames="pools")
def _block(block: Block, x: Array, rotations: Array, pools: Pools, batch: Batch) -> tuple[Array, Pools]:
    query, key, value = (part[0] for part in block.before_attention(x, rotations))
    table, lengths, starts = batch.page_table, batch.lengths, batch.query_starts
    # FP8 needs no scale for numbers of up to 448: its exponent does that work.
    keys = jax_fmha.write_pages(pools[0], key, table, lengths, query_starts=starts)
    values = jax_fmha.write_pages(pools[1], value, table, lengths, query_starts=starts)
    attended = jax_fmha.paged_attention(query, keys, values, table, lengths, query_starts=starts)
    return block.after_attention(x, attended), (keys, values)


def forward(model: Llama, cache: list[Pools], batch: Batch) -> tuple[Array, list[Pools]]:
    """The last block's output `[rows, width]`, and the updated cache. The old one is donated."""
    # To all but attention, the rows are one long sequence.
    x, rotations = model.ends.embed_at(jnp.asarray(batch.tokens)[None], jnp.asarray(batch.positions))
    updated = []
    for block, pools in zip(model.blocks, cache, strict=True):
        x, pools = _block(block, x, rotations, pools, batch)
        updated.append(pools)
    return x[0], updated


@jit_step
def _step(
    structure: jax.tree_util.PyTreeDef,
    weights: list[Array],
    cache: list[Pools],
    batch: Batch,
    temperature: float,
) -> tuple[Array, list[Pools]]:
    model = jax.tree.unflatten(structure, weights)
    x, cache = forward(model, cache, batch)
    logits = model.ends.logits(x[jnp.maximum(batch.query_starts[1:] - 1, 0)])
    keys = jax.vmap(jax.random.key)(batch.seeds)
    tokens = jax.vmap(lambda *slot: sample(*slot, temperature))(logits, keys, batch.lengths)
    return tokens[:, 0], cache


class Engine:
    def __init__(self, model: Llama, pages: Pages, dtype: DTypeLike, temperature: float = 0.0) -> None:
        self._weights, self._structure = jax.tree.flatten(model)
        self._temperature = temperature
        self.cache = empty_cache(model, pages, dtype)

    def step(self, batch: Batch) -> list[int]:
        """The token that follows each slot's last row."""
        tokens, self.cache = _step(self._structure, self._weights, self.cache, batch, self._temperature)
        return tokens.tolist()
