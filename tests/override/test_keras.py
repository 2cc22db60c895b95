"""Keras's layers under an override, against themselves without one."""

import jax
import keras
import numpy as np
import pytest
from keras import layers

import jax_fmha
from tests.override.support import assert_drops, assert_left, assert_taken, mask_with_empty_rows
from tests.support.arrays import normal

JAX_NN, MULTI_HEAD = "jax.nn.dot_product_attention", "keras.layers.MultiHeadAttention"
GROUPED, SINGLE_HEAD = "keras.layers.GroupQueryAttention", "keras.layers.Attention"
B, T, S, WIDTH = 2, 5, 7, 8
X, MEMORY = normal(B, T, WIDTH), normal(B, S, WIDTH, seed=1)
MASK = mask_with_empty_rows(B, T, S)
CHEAP = {"kernel_initializer": "zeros"}  # The tests bring their own parameters.


def functional(layer, *inputs, **options):
    """The layer as a function of its parameters and inputs, and those."""
    layer.build(*jax.tree.map(np.shape, inputs))
    parameters = [normal(*x.shape, seed=i) / 2 for i, x in enumerate(layer.trainable_variables)]

    def function(parameters, *inputs):
        return layer.stateless_call(parameters, layer.non_trainable_variables, *inputs, **options)[0]

    return function, parameters, *inputs


@pytest.mark.slow_except("0.1")
@pytest.mark.parametrize(("rate", "by"), [(0.0, JAX_NN), (0.1, MULTI_HEAD)])
def test_empty_rows_give_the_mean_without_dropout_and_zeros_with_it(rate, by):
    layer = layers.MultiHeadAttention(2, 4, dropout=rate, **CHEAP)
    assert_taken(*functional(layer, X, MEMORY, attention_mask=MASK), by=by)


@pytest.mark.slow
def test_causal_mask_with_a_value_of_its_own_size():
    layer = layers.MultiHeadAttention(2, 4, value_dim=6, dropout=0.1, **CHEAP)
    assert_taken(*functional(layer, X, MEMORY, use_causal_mask=True), by=MULTI_HEAD)


@pytest.mark.slow
def test_grouped_heads_with_a_mask_of_floats():
    layer, mask = layers.GroupQueryAttention(4, 4, 2, dropout=0.1, **CHEAP), np.where(MASK, 0.9, 0.2)
    assert_taken(*functional(layer, X, MEMORY, attention_mask=mask.astype(np.float32)), by=GROUPED)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axes", "mask_shape"),
    [(None, (B, 3, 1, 3, 4)), ((1,), (B, 4, 3, 3)), ((2, 1), (B, 1, 1, 4, 3))],
    ids=str,
)
def test_attention_over_an_images_axes(axes, mask_shape, float32_matmuls):
    layer, image = layers.MultiHeadAttention(2, 4, attention_axes=axes, **CHEAP), normal(B, 3, 4, WIDTH)
    arguments = functional(layer, image, image, attention_mask=mask_with_empty_rows(*mask_shape))
    assert_taken(*arguments, by=MULTI_HEAD, jit=jax.jit)


@pytest.mark.slow
def test_single_head_layer_with_a_learned_scale_and_both_masks():
    mask = [np.arange(T) < np.array([[T], [3]]), np.arange(S) >= np.array([[0], [2]])]
    inputs = [X, normal(B, S, 3, seed=2), MEMORY]
    arguments = functional(layers.Attention(use_scale=True), inputs, mask=mask, use_causal_mask=True)
    assert_taken(*arguments, by=SINGLE_HEAD)


def test_mixed_precision_keeps_its_dtype():
    layer = layers.MultiHeadAttention(2, 4, dropout=0.1, dtype="mixed_bfloat16", **CHEAP)
    assert_taken(*functional(layer, X, MEMORY), by=MULTI_HEAD, tolerance=2**-4, jit=jax.jit)


@pytest.mark.slow_except(MULTI_HEAD)
@pytest.mark.parametrize("name", [MULTI_HEAD, SINGLE_HEAD])
def test_dropout_keeps_its_rate_and_draws_one_seed_a_call(name):
    identity = np.eye(32, dtype=np.float32)[None]
    if name == SINGLE_HEAD:
        layer = layers.Attention(dropout=0.25, seed=0)
        inputs = ([0 * identity, identity],)
    else:
        layer = layers.MultiHeadAttention(1, 32, dropout=0.25, use_bias=False, seed=0, **CHEAP)
        layer.build(identity.shape, identity.shape)
        layer.value_dense.kernel.assign(identity.swapaxes(0, 1))
        layer.output_dense.kernel.assign(identity)
        inputs = identity, identity
    with jax_fmha.override() as fused:
        first, second = (assert_drops(layer(*inputs, training=True), 0.25) for _ in range(2))
    assert [(call.function, call.count) for call in fused.report().taken] == [(name, 2)]
    assert (first != second).any()
    assert [list(np.asarray(state)) for state in layer.non_trainable_variables] == [[0, 2]]


def test_call_that_is_left_draws_only_the_originals_seed():
    layer = layers.Attention(dropout=0.25, seed=0)
    with jax_fmha.override() as fused:
        layer([X[:1], MEMORY], training=True)
    assert "batch dims" in fused.report().left[0].reason
    assert list(np.asarray(layer.seed_generator.state)) == [0, 1]


class Capped(layers.MultiHeadAttention):
    def _masked_softmax(self, scores, attention_mask=None):
        return super()._masked_softmax(keras.ops.tanh(scores), attention_mask)


WEIGHTS = {"return_attention_scores": True}
LEFT = {
    "weights": (lambda: layers.MultiHeadAttention(2, 4, **CHEAP), (X, X), WEIGHTS, "return_attention_scores"),
    "grouped": (
        lambda: layers.GroupQueryAttention(4, 2, 1, **CHEAP),
        (X, X),
        WEIGHTS,
        "return_attention_scores",
    ),
    "single": (layers.Attention, ([X, X],), WEIGHTS, "return_attention_scores"),
    "subclass": (
        lambda: Capped(2, 4, dropout=0.1, **CHEAP),
        (X, X),
        {},
        "Capped has its own _masked_softmax",
    ),
    "concat": (lambda: layers.Attention(score_mode="concat"), ([X, X],), {}, "not a dot product"),
    "additive": (lambda: layers.AdditiveAttention(use_scale=False), ([X, X],), {}, "own _calculate_scores"),
}


@pytest.mark.parametrize("name", LEFT)
def test_layer_that_needs_the_weights_runs_as_before(name):
    make, inputs, options, because = LEFT[name]
    assert_left(*functional(make(), *inputs, **options), because=because)


@pytest.mark.parametrize(
    ("version", "make", "inputs", "options"),
    [
        ("3.9.2", lambda: layers.MultiHeadAttention(2, 4, dropout=0.1, **CHEAP), (X, X), {}),
        (
            "3.13.2",
            lambda: layers.GroupQueryAttention(4, 2, 1, dropout=0.1, **CHEAP),
            (X, MEMORY),
            {"attention_mask": MASK.astype(np.float32)},
        ),
        ("3.15.0", layers.Attention, ([X, MEMORY],), {"mask": [None, MASK[:, 0]]}),
    ],
    ids=["dropout", "float_mask", "masked_value"],
)
def test_keras_with_other_conventions_runs_as_before(version, make, inputs, options, monkeypatch):
    monkeypatch.setattr(keras, "__version__", version)
    assert_left(*functional(make(), *inputs, **options), because=r"needs Keras 3\.\d+ or later")


def test_other_back_end_is_not_touched(monkeypatch):
    function, *arguments = functional(layers.MultiHeadAttention(2, 4, dropout=0.1, **CHEAP), X, X)
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    with jax_fmha.override() as fused:
        assert "jax_fmha_attention" not in str(jax.make_jaxpr(function)(*arguments))
    assert fused.report() == jax_fmha.OverrideReport((), ())
