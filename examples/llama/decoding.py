"""Generates tokens, one compiled step for each."""

import functools
import time
from collections.abc import Container, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from examples.llama.model import Cache, Llama


@functools.partial(jax.jit, static_argnames="temperature")
def _sample(logits: Array, key: Array, position: Array, temperature: float) -> Array:
    if temperature:
        logits += temperature * jax.random.gumbel(jax.random.fold_in(key, position), logits.shape)
    return logits.argmax(-1, keepdims=True).astype(jnp.int32)


def _next_token(
    model: Llama, tokens: Array, cache: Cache, key: Array, temperature: float
) -> tuple[Array, Cache]:
    logits, cache = model.extend(tokens, cache)
    return _sample(logits, key, cache.length, temperature), cache


# It takes the model as leaves, because flattening the modules would take longer than a GPU's step.
@functools.partial(jax.jit, static_argnames=("structure", "temperature"), donate_argnames="cache")
def _step(
    structure: jax.tree_util.PyTreeDef,
    weights: list[Array],
    token: Array,
    cache: Cache,
    key: Array,
    temperature: float,
) -> tuple[Array, Cache]:
    return _next_token(jax.tree.unflatten(structure, weights), token, cache, key, temperature)


class Generation:
    """Iterating over it gives the tokens that follow a prompt, until a stop token or the limit."""

    def __init__(
        self,
        model: Llama,
        prompt: Sequence[int],
        limit: int,
        stop_tokens: Container[int] = (),
        temperature: float = 0.0,
        seed: int = 0,
    ) -> None:
        self._model, self._prompt, self._limit = model, prompt, limit
        self._stop_tokens, self._temperature, self._key = stop_tokens, temperature, jax.random.key(seed)
        self._arrivals: list[float] = []

    def __iter__(self) -> Iterator[int]:
        self._arrivals = []
        for token in self._tokens():
            value = token.item()
            self._arrivals.append(time.perf_counter())
            if value in self._stop_tokens:
                return
            yield value

    @property
    def tokens_a_second(self) -> float | None:
        """From the second token on, which leaves out the prompt and the compilation of the step."""
        timed = self._arrivals[1:]
        return (len(timed) - 1) / (timed[-1] - timed[0]) if len(timed) > 1 else None

    def _tokens(self) -> Iterator[Array]:
        cache = self._model.empty_cache(1, len(self._prompt) + self._limit)
        weights, structure = jax.tree.flatten(self._model)
        prompt = jnp.array([self._prompt], jnp.int32)
        token, cache = _next_token(self._model, prompt, cache, self._key, self._temperature)
        for _ in range(self._limit - 1):
            # The next step is under way while the host waits for this token and prints it.
            following, cache = _step(structure, weights, token, cache, self._key, self._temperature)
            yield token
            token = following
        yield token
