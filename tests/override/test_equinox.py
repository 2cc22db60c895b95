"""Equinox's layer under an override, against itself without one."""

import equinox as eqx
import jax
import numpy as np
import pytest

import jax_fmha
from jax_fmha._core.custom_call import equations
from tests.override.support import assert_drops, assert_left, assert_taken, mask_with_empty_rows
from tests.support.arrays import normal

NAME = "equinox.nn.MultiheadAttention"
B, T, S, N, WIDTH = 2, 5, 7, 3, 12
X, MEMORY = normal(B, T, WIDTH), normal(B, S, WIDTH, seed=1)


def layer_with(**options):
    layer = eqx.filter_eval_shape(eqx.nn.MultiheadAttention, N, WIDTH, key=jax.random.key(0), **options)
    leaves, tree = jax.tree.flatten(layer)
    return tree.unflatten(
        normal(*x.shape, seed=i) / 4 if hasattr(x, "shape") else x for i, x in enumerate(leaves)
    )


@pytest.mark.slow_except("each_head")
@pytest.mark.parametrize("shape", [(B, T, S), (B, N, T, S)], ids=["shared", "each_head"])
def test_layer_with_empty_rows_and_a_value_of_its_own_size(shape):
    parameters, rest = eqx.partition(layer_with(vo_size=6, dropout_p=0.5, inference=True), eqx.is_array)

    def function(parameters, x, memory):
        return jax.vmap(eqx.combine(parameters, rest))(x, memory, memory, mask_with_empty_rows(*shape))

    assert_taken(function, parameters, X, MEMORY, by=NAME)


def test_heads_and_examples_are_one_call_with_no_copy_of_the_mask():
    layer, mask = layer_with(dropout_p=0.5), np.tri(T, S, dtype=bool)
    function = jax.jit(jax.vmap(lambda x, memory, key: layer(x, memory, memory, mask, key=key)))
    with jax_fmha.override():
        traced = function.trace(X, MEMORY, jax.random.split(jax.random.key(0), B))
    (call,) = (x for x in equations(traced.jaxpr) if x.primitive.name == "jax_fmha_attention_forward")
    shapes = {name: x.aval.shape for name, x in zip(call.params["given"], call.invars, strict=True)}
    assert (shapes["query"], shapes["mask"]) == ((B, T, N, WIDTH // N), (1, 1, T, S))


def test_dropout_keeps_its_rate_and_each_head_has_its_own_pattern():
    layer = eqx.nn.MultiheadAttention(2, 64, dropout_p=0.25, key=jax.random.key(0))
    layer = eqx.tree_at(lambda x: (x.query_proj, x.value_proj, x.output_proj), layer, [eqx.nn.Identity()] * 3)
    zeros, identities = np.zeros((32, 64), np.float32), np.tile(np.eye(32, dtype=np.float32), 2)
    with jax_fmha.override() as fused:
        weights = eqx.filter_jit(layer)(zeros, zeros, identities, key=jax.random.key(1))
    assert fused.report().taken
    first, second = assert_drops(weights.reshape(32, 2, 32).swapaxes(0, 1), 0.25)
    assert (first != second).any()


def test_dropout_without_a_key_fails_as_before():
    with jax_fmha.override(), pytest.raises(RuntimeError, match="Dropout requires a key"):
        jax.eval_shape(lambda x: layer_with(dropout_p=0.5)(x, x, x), X[0])


def test_other_dropout_runs_as_before():
    class Doubling(eqx.nn.Dropout):
        def __call__(self, x, **_):
            return 2 * x

    layer = eqx.tree_at(lambda x: x.dropout, layer_with(), Doubling())
    assert_left(lambda x: layer(x, x, x), X[0], because="its dropout is a Doubling")


def test_traced_dropout_rate_runs_as_before():
    def function(layer, x):
        return layer(x, x, x, key=jax.random.key(0), inference=False)

    assert_left(function, layer_with(dropout_p=0.5), X[0], because="dropout_rate .* traced")
