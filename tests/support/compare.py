"""Comparisons of arrays, or of trees of them."""

import jax
import jax.numpy as jnp
import numpy as np


def assert_close(got, want, *, rtol=0, atol=0, of_largest=0, name=""):
    """As in NumPy, but `atol` is at least `of_largest` times the largest finite value in the wanted array."""

    def check(x, y):
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        largest = np.abs(y[np.isfinite(y)]).max(initial=0)
        np.testing.assert_allclose(x, y, rtol=rtol, atol=max(atol, of_largest * largest), err_msg=name)

    jax.tree.map(check, got, want)


def assert_same(got, want):
    """The same structure, shapes, dtypes and values."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert x.dtype == y.dtype
        plain = jax.random.key_data if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else np.asarray
        np.testing.assert_array_equal(plain(x), plain(y), strict=True)
