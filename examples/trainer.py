"""Trains the transformer, and samples from it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from examples.text import Batch
from examples.transformer import ATTENTION_FNS, ModelConfig, Transformer


@dataclasses.dataclass(frozen=True)
class Recipe:
    model: ModelConfig
    batch: int
    context: int
    steps: int
    learning_rate: float


def mean_loss(model: Transformer, batch: Batch) -> Array:
    """In nats per byte. A document's first byte is not a target: the previous document cannot predict it."""
    tokens, ids = jax.tree.map(jnp.asarray, batch)
    logits = model(tokens[:, :-1], None if ids is None else ids[:, :-1])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:].astype(jnp.int32))
    if ids is None:
        return losses.mean()
    is_target = ids[:, 1:] == ids[:, :-1]
    return losses.sum(where=is_target) / jnp.maximum(is_target.sum(dtype=jnp.float32), 1)


class Trainer:
    """A model with its optimizer. Equal seeds give equal initial weights, whichever attention is used."""

    def __init__(self, recipe: Recipe, attention: str, seed: int) -> None:
        model = Transformer(recipe.model, ATTENTION_FNS[attention], nnx.Rngs(seed))
        # Split once, so that a step does not pay for walking the module graph.
        self._graph, self._params = nnx.split(model)
        peak, warmup = recipe.learning_rate, recipe.steps // 10 + 1
        schedule = optax.warmup_cosine_decay_schedule(peak / 10, peak, warmup, recipe.steps + 1, peak / 10)
        self._optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))
        self._opt_state = jax.jit(self._optimizer.init)(self._params)
        self._jitted_update = jax.jit(self._update, donate_argnums=(0, 1))

    @property
    def parameter_count(self) -> int:
        return sum(x.size for x in jax.tree.leaves(self._params))

    def step(self, batch: Batch) -> Array:
        """One optimizer step. Returns the loss in nats per byte, without blocking on the device."""
        self._params, self._opt_state, loss = self._jitted_update(self._params, self._opt_state, batch)
        return loss

    def sample(self, prompt: np.ndarray, length: int, seed: int, temperature: float = 0.7) -> bytes:
        """Continues `prompt` to `length` bytes."""

        @jax.jit
        def extend(params: Any, tokens: Array, position: int) -> Array:
            # One shape serves every position: attention is causal, so the unwritten bytes change nothing.
            logits = nnx.merge(self._graph, params)(tokens[None])[0, position - 1]
            key = jax.random.fold_in(jax.random.key(seed), position)
            return tokens.at[position].set(
                jax.random.categorical(key, logits / temperature).astype(jnp.uint8)
            )

        tokens = jnp.asarray(np.pad(prompt, (0, length - len(prompt))))
        for position in range(len(prompt), length):
            tokens = extend(self._params, tokens, position)
        return np.asarray(tokens).tobytes()

    def _loss(self, params: Any, batch: Batch) -> Array:
        return mean_loss(nnx.merge(self._graph, params), batch)

    def _update(self, params: Any, opt_state: Any, batch: Batch) -> tuple[Any, Any, Array]:
        loss, gradients = jax.value_and_grad(self._loss)(params, batch)
        updates, opt_state = self._optimizer.update(gradients, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss
