"""What the frameworks' transformers share: their sizes, and a step of training."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

FRAMEWORKS = "keras", "equinox", "linen", "nnx"
VOCABULARY = 256


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int
    heads: int
    head_dim: int
    length: int
    dtype: str  # Of the activations. Parameters are float32.
    dropout: float = 0.0  # Of the attention weights.

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


class Model(NamedTuple):
    parameters: Any
    logits: Callable[[Any, Array, Array], Any]  # From parameters, tokens and a key for dropout.


class State(NamedTuple):
    parameters: Any
    optimizer: Any


_OPTIMIZER = optax.adam(1e-3)


def builder(framework: str) -> Callable[[Config], Model]:
    """Imports the framework only now, so that the other suites run without it."""
    return importlib.import_module(f"bench.suites.frameworks.{framework}_model").build


@jax.jit
def first_state(parameters: Any) -> State:
    return State(parameters, _OPTIMIZER.init(parameters))


def training_step(model: Model) -> Any:
    """A jitted `(state, tokens, key) -> (state, loss)`. A row of `tokens` has one more than the length."""

    def loss_of(parameters: Any, tokens: Array, key: Array) -> Array:
        logits = model.logits(parameters, tokens[:, :-1], key).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    @jax.jit
    def step(state: State, tokens: Array, key: Array) -> tuple[State, Array]:
        loss, gradients = jax.value_and_grad(loss_of)(state.parameters, tokens, key)
        updates, optimizer = _OPTIMIZER.update(gradients, state.optimizer)
        return State(optax.apply_updates(state.parameters, updates), optimizer), loss

    return step
