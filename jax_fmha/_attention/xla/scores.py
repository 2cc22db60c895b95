"""The portable path's score chain, from a block of QK^T to its masked scores, and its derivatives."""

import jax.numpy as jnp
from jax import Array

from jax_fmha._attention.mods import mapped
from jax_fmha._attention.mods.program import Program
from jax_fmha._attention.operands import biases_in
from jax_fmha._attention.xla import dropout
from jax_fmha._attention.xla.blocks import Grid, Place
from jax_fmha._core.sharding import Named


class Scores:
    """One block's `values`: scaled, capped, biased, through `score_mod` and masked, in that order."""

    def __init__(self, grid: Grid, place: Place, query: Array, key: Array) -> None:
        self.grid, self.place = grid, place
        options, arrays = grid.options, grid.arrays
        self.qk = grid.pairs(query, key)
        scores = self.qk * grid.scale
        self._tanh = None
        if options.softcap:
            self._tanh = jnp.tanh(scores / options.softcap)
            scores = options.softcap * self._tanh
        self._before_mod = scores = self.biased(scores, arrays)
        if options.mods.score is not None:
            scores = jnp.broadcast_to(self._evaluated(options.mods.score), scores.shape)
        self.values = jnp.where(place.visible, scores, -jnp.inf)

        self._kept = None
        if "seeds" in arrays:
            numbers = dropout.random_numbers(arrays["seeds"], place.rows, place.columns)
            self._kept = grid.grouped(numbers >= options.dropout_threshold)

    def _mod_inputs(self, **more_tables: Array) -> tuple[Named, Named]:
        cells, tables = self.grid.mod_inputs(self.place.rows, self.place.columns, **more_tables)
        return cells | {"score": self._before_mod}, tables

    def _evaluated(self, program: Program, **more_tables: Array) -> Array:
        return mapped.values(program, *self._mod_inputs(**more_tables))

    def through_mod(self, x: Array) -> Array:
        """Multiplies by the derivative of `score_mod`, which may be anything in a hidden cell."""
        slope = self.grid.options.mods.slope
        return x if slope is None else x * jnp.where(self.values > -jnp.inf, self._evaluated(slope), 0)

    def moved_by(self, table: str, d_table: Array) -> Array:
        """The tangent of the values, for one of a table."""
        tangent = dict(self.grid.options.mods.tangents)[table]
        return jnp.where(self.values > -jnp.inf, self._evaluated(tangent, **{f"d_{table}": d_table}), 0)

    def table_gradient(self, table: str, total: Array, d_values: Array) -> Array:
        """The transpose of that, added to `total`."""
        options, shape = self.grid.options, total[..., None, None, None, None, :].shape
        tangent = dict(options.mods.tangents)[table]
        found = mapped.table_gradient(
            tangent, table, *self._mod_inputs(), shape, d_values, options.reproducible
        )
        return total + found.reshape(total.shape)

    def alibi(self) -> Array:
        """What a slope of one adds."""
        return -jnp.abs(self.grid.distances(self.place.rows, self.place.columns)).astype(self.grid.sum_dtype)

    def biased(self, x: Array, arrays: Named) -> Array:
        """Adds ALiBi and the biases. It is linear, so it serves their tangents too."""
        if "slopes" in arrays:
            x += self.grid.for_each_head(arrays["slopes"]) * self.alibi()
        if biases := biases_in(arrays):
            x += self.grid.sum_of_cells(biases, self.place.rows, self.place.columns)
        return x

    def through_cap(self, x: Array) -> Array:
        """Multiplies by the derivative of the cap."""
        return x if self._tanh is None else x * (1 - self._tanh) * (1 + self._tanh)

    def by_scale(self) -> Array:
        """The derivative of the values by the scale."""
        return self.through_mod(self.through_cap(jnp.where(self.place.visible, self.qk, 0)))

    def dropped(self, x: Array) -> Array:
        """Dropout, which is its own derivative, without its scale: a weight of 1 must survive rounding."""
        return x if self._kept is None else jnp.where(self._kept, x, 0)
