"""Each framework's transformer trains under an override as it does without one."""

import dataclasses

import jax
import keras
import numpy as np
import pytest

import jax_fmha
from bench.suites.frameworks import keras_model, training
from tests.override.support import kernels_in
from tests.support.compare import assert_close

STEPS, BATCH = 20, 4
CONFIG = training.Config(layers=1, heads=2, head_dim=16, length=16, dtype="float32")
# Each token repeats the one three places before it, which only attention can find.
TOKENS = np.tile(np.random.default_rng(0).integers(8, size=(STEPS, BATCH, 3), dtype=np.int32), 6)[..., :17]


def assert_same_losses(train):
    with jax.default_matmul_precision("highest"):
        want = train()
        with jax_fmha.override() as fused:
            got = train()
    assert len(got) == STEPS and want[-1] < 0.9 * want[0]
    assert_close(np.array(got), np.array(want), rtol=1e-5)
    assert fused.report().taken and not fused.report().left


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["equinox", "linen", "nnx"])
def test_losses_stay(framework):
    model = training.builder(framework)(CONFIG)
    step = training.training_step(model)

    def train():
        state, losses = training.first_state(model.parameters), []
        for tokens in TOKENS:
            state, loss = step(state, tokens, jax.random.key(0))
            losses.append(loss)
        return losses

    assert_same_losses(train)


@pytest.mark.slow
def test_losses_of_keras_fit_stay():
    """One compiled model does both runs, so its second must not take the first's trace."""
    model = keras_model.transformer(CONFIG)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), jit_compile=True)
    model.optimizer.build(model.trainable_variables)
    start = [(x, x.numpy()) for x in (*model.variables, *model.optimizer.variables)]

    def train():
        for variable, value in start:
            variable.assign(value)
        tokens = TOKENS[0]
        return model.fit(tokens[:, :-1], tokens[:, 1:], epochs=STEPS, shuffle=False, verbose=0).history[
            "loss"
        ]

    assert_same_losses(train)


@pytest.mark.slow
@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("framework", training.FRAMEWORKS)
def test_cuda_lowering_of_a_step_holds_our_kernels(framework, dropout):
    model = training.builder(framework)(dataclasses.replace(CONFIG, dtype="bfloat16", dropout=dropout))
    arguments = training.first_state(model.parameters), TOKENS[0], jax.random.key(0)
    with jax_fmha.override() as fused:
        assert kernels_in(training.training_step(model), *arguments) == {"forward", "backward"}
    assert [call.query[:8] for call in fused.report().taken] == ["bfloat16"] and not fused.report().left
