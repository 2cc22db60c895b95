"""The portable path's chain from a block of products to a block of weights, and its derivatives."""

import jax.numpy as jnp
from jax import Array

from jax_fmha._attention import dropout
from jax_fmha._attention.blocks import Grid, Place


class Scores:
    """One block's `values`: scaled, capped, biased and masked, in that order."""

    def __init__(self, grid: Grid, place: Place, query: Array, key: Array) -> None:
        self.grid, self.place = grid, place
        options, extras = grid.options, grid.extras
        scores = grid.pairs(query, key) * options.scale
        self._tanh = None
        if options.softcap is not None:
            self._tanh = jnp.tanh(scores / options.softcap)
            scores = options.softcap * self._tanh
        self.values = jnp.where(place.visible, self.biased(scores, extras.bias, extras.slopes), -jnp.inf)

        self._kept = None
        if extras.seeds is not None:
            numbers = dropout.random_numbers(extras.seeds, place.rows, place.columns)
            self._kept = grid.grouped(numbers >= options.dropout_threshold)

    def alibi(self) -> Array:
        """What a slope of one adds."""
        return -jnp.abs(self.grid.distances(self.place.rows, self.place.columns)).astype(jnp.float32)

    def biased(self, x: Array, bias: Array | None, slopes: Array | None) -> Array:
        """Adds ALiBi and the bias. It is linear, so it serves their tangents too."""
        if slopes is not None:
            x += self.grid.grouped(slopes[..., None, None]) * self.alibi()
        if bias is not None:
            x += self.grid.cells(bias, self.place.rows, self.place.columns).astype(jnp.float32)
        return x

    def through_cap(self, x: Array) -> Array:
        """Multiplies by the derivative of the cap."""
        return x if self._tanh is None else x * (1 - self._tanh) * (1 + self._tanh)

    def dropped(self, x: Array) -> Array:
        """Applies dropout, which is its own derivative."""
        return x if self._kept is None else jnp.where(self._kept, x * self.grid.options.dropout_scale, 0)
