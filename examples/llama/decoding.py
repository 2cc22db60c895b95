"""Autoregressive decoding, with a few steps in each dispatch of one jitted loop."""

import functools
import itertools
import time
from collections.abc import Container, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from examples.llama.model import Cache, Llama

# Dispatching a program with hundreds of weights takes the host about as long as a step takes a fast GPU.
STEPS_A_DISPATCH = 4
# Lets a block's small kernels (RoPE and the two KV cache writes) run concurrently in the CUDA graph.
COMPILER_OPTIONS = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}
# A step takes the model as leaves, because flattening the modules would take longer than a GPU's step.
jit_step = functools.partial(
    jax.jit,
    static_argnames=("structure", "temperature"),
    donate_argnames="cache",
    compiler_options=COMPILER_OPTIONS,
)


@functools.partial(jax.jit, static_argnames="temperature")
def sample(logits: Array, key: Array, position: Array, temperature: float) -> Array:
    if temperature:
        logits += temperature * jax.random.gumbel(jax.random.fold_in(key, position), logits.shape)
    return logits.argmax(-1, keepdims=True).astype(jnp.int32)


def _next_token(
    model: Llama, tokens: Array, cache: Cache, key: Array, temperature: float
) -> tuple[Array, Cache]:
    logits, cache = model.extend(tokens, cache)
    return sample(logits, key, cache.length, temperature), cache


@jit_step
def _steps(
    structure: jax.tree_util.PyTreeDef,
    weights: list[Array],
    token: Array,
    cache: Cache,
    key: Array,
    temperature: float,
) -> tuple[tuple[Array, Cache], Array]:
    """Returns `((last token, cache), all new tokens)`."""
    model = jax.tree.unflatten(structure, weights)

    def step(state: tuple[Array, Cache], _: None) -> tuple[tuple[Array, Cache], Array]:
        token, cache = _next_token(model, *state, key, temperature)
        return (token, cache), token

    return jax.lax.scan(step, (token, cache), length=STEPS_A_DISPATCH)


class _Stopwatch:
    """Times the loop's calls after the first, which leaves out prefill and compilation."""

    def __init__(self) -> None:
        self._calls: list[Array] = []
        self._start = 0.0

    def add(self, tokens: Array) -> None:
        if not self._calls:
            jax.block_until_ready(tokens)
            self._start = time.perf_counter()
        self._calls.append(tokens)

    def tokens_a_second(self) -> float | None:
        timed = jax.block_until_ready(self._calls[1:])
        return STEPS_A_DISPATCH * len(timed) / (time.perf_counter() - self._start) if timed else None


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
        self.tokens_a_second: float | None = None  # Set when an iteration ends, if it had calls to time.

    def __iter__(self) -> Iterator[int]:
        stopwatch = _Stopwatch()
        batches = (np.ravel(jax.device_get(tokens)).tolist() for tokens in self._dispatches(stopwatch))
        tokens = itertools.islice(itertools.chain.from_iterable(batches), self._limit)
        yield from itertools.takewhile(lambda token: token not in self._stop_tokens, tokens)
        self.tokens_a_second = stopwatch.tokens_a_second()

    def _dispatches(self, stopwatch: _Stopwatch) -> Iterator[Array]:
        """Yields each dispatch's tokens. The last dispatch may run past the limit."""
        cache = self._model.empty_cache(1, len(self._prompt) + self._limit, spare=STEPS_A_DISPATCH)
        weights, structure = jax.tree.flatten(self._model)
        prompt = jnp.array([self._prompt], jnp.int32)
        token, cache = _next_token(self._model, prompt, cache, self._key, self._temperature)
        tokens = token
        for _ in range(1, self._limit, STEPS_A_DISPATCH):
            # The next steps are under way while the host waits for these tokens and prints them.
            (token, cache), following = _steps(structure, weights, token, cache, self._key, self._temperature)
            stopwatch.add(following)
            yield tokens
            tokens = following
        yield tokens
