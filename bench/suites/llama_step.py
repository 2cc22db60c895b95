"""A decoding step of the example's language model with random weights: the contenders and the race."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from bench.harness.checked_rows import Checked, Row, check_and_time
from bench.harness.progress import progress
from bench.harness.settings import Settings
from bench.suites.attention.cases import noise
from bench.suites.attention.contenders import OURS
from bench.suites.attention.programs import jax_runner
from bench.suites.attention.reference import QUICK_COMPILE, relative_error
from bench.suites.quantized_matmul.cases import Format
from examples.llama.config import Config
from examples.llama.decoding import COMPILER_OPTIONS, STEPS_A_DISPATCH
from examples.llama.model import Attend, Block, Cache, Ends, Llama, Quantization, causal_attention
from jax_fmha.flax import QuantizedLinear

DTYPE = "bfloat16"
CUDNN = "cudnn"
# Of the logits' relative error in the 2-norm. Rounding to bfloat16 through 32 layers gives about 0.03.
TOLERANCE = 0.05
DISPATCHES = 16


@dataclasses.dataclass(frozen=True)
class StepCase:
    label: str
    config: Config
    batch: int
    context: int  # The step's token takes the last place in the cache.

    @property
    def name(self) -> str:
        return f"{self.label}-S{self.context}-B{self.batch}"


class State(NamedTuple):
    tokens: Array
    cache: Cache
    logits: Array  # After the tokens.


class Contender(NamedTuple):
    quantization: Quantization | None
    attend: Attend


def _jax_attention(query: Array, key: Array, value: Array, start: Array | None, **options: Any) -> Array:
    """One query, which sees all the filled keys."""
    assert start is not None
    lengths = jnp.full(len(query), start + 1)
    return jax.nn.dot_product_attention(query, key, value, key_value_seq_lengths=lengths, **options)


PEERS = {CUDNN: Contender(None, functools.partial(_jax_attention, implementation="cudnn"))}


@functools.partial(jax.jit, static_argnames=("shape", "deviation"))
def _draw(seed: int, shape: tuple[int, ...], deviation: float) -> Array:
    return (noise(seed, math.prod(shape), "float32") * deviation).astype(DTYPE).reshape(shape)


def _random_tensor(name: str, shape: tuple[int, ...]) -> Array:
    if name.endswith("norm.weight"):
        return jnp.ones(shape, DTYPE)
    return _draw(zlib.crc32(name.encode()) >> 1, shape, shape[-1] ** -0.5)


def _first_state(case: StepCase) -> State:
    config = case.config
    shape = case.batch, case.context, config.key_heads, config.head_dim
    # Attention averages the values. They are large, or a fault in it would hardly move the logits.
    layers = [
        (_draw(2 * index, shape, 1.0), _draw(2 * index + 1, shape, case.context**0.5 / 4))
        for index in range(config.layers)
    ]
    tokens = jnp.arange(case.batch, dtype=jnp.int32)[:, None]
    logits = jnp.zeros((case.batch, config.vocabulary), jnp.float32)
    return State(tokens, Cache(layers, jnp.int32(case.context - 1)), logits)


def _compile_step(case: StepCase, contender: Contender, built: Future[Llama]) -> jax.stages.Compiled:
    weights, structure = jax.tree.flatten(built.result())

    def steps(weights: list[Array], state: State) -> State:
        model = jax.tree.unflatten(structure, weights)

        def step(_: int, state: State) -> State:
            tokens = state.logits.argmax(-1, keepdims=True)
            logits, cache = model.extend(tokens, state.cache, contender.attend)
            # The length stays, so that every step has the same context.
            return State(tokens, cache._replace(length=state.cache.length), logits)

        return jax.lax.fori_loop(0, STEPS_A_DISPATCH, step, state)

    # The donated state keeps its addresses, so XLA never has to record its graph again.
    jitted = jax.jit(steps, donate_argnames="state", keep_unused=True, compiler_options=COMPILER_OPTIONS)
    return jitted.lower(weights, jax.eval_shape(lambda: _first_state(case))).compile()


@functools.partial(jax.jit, compiler_options=QUICK_COMPILE)
def _float32_block(block: Block, x: Array, rotations: Array, cached: Sequence[Array], start: Array) -> Array:
    key, value = (part.astype(jnp.float32) for part in cached)
    with jax.default_matmul_precision("highest"):
        return block(x, rotations, (key, value), start, _jax_attention)[0]


@functools.partial(jax.jit, compiler_options=QUICK_COMPILE)
def _float32_logits(ends: Ends, x: Array) -> Array:
    with jax.default_matmul_precision("highest"):
        return ends.logits(x[:, -1])


def _expected_logits(model: Llama, state: State) -> Array:
    """From the same weights with float32 activations, for which none of our kernels runs."""
    x, rotations = model.ends.embed(state.tokens, state.cache.length)
    x = x.astype(jnp.float32)
    for block, cached in zip(model.blocks, state.cache.layers, strict=True):
        x = _float32_block(block, x, rotations, cached, state.cache.length)
    return _float32_logits(model.ends, x).block_until_ready()


def _distinct_products(model: Llama) -> list[QuantizedLinear]:
    modules = (module for part in (model.blocks[0], model.ends) for _, module in nnx.iter_modules(part))
    return [module for module in modules if isinstance(module, QuantizedLinear)]


def _compile_product(layer: QuantizedLinear, batch: int) -> None:
    """Our kernels compile in their first call, which a step would make one after another."""
    x = jnp.zeros((batch, layer.in_features), DTYPE)
    jax.jit(QuantizedLinear.__call__)(layer, x).block_until_ready()


class _Heat:
    """The contenders of a case share one state, since at a large batch its cache rivals the weights."""

    def __init__(self, case: StepCase) -> None:
        self._case, self._state = case, _first_state(case)

    def compile_attention(self) -> None:
        config, cache = self._case.config, self._state.cache
        query = jnp.zeros((self._case.batch, 1, config.query_heads, config.head_dim), DTYPE)
        jax.jit(causal_attention)(query, *cache.layers[0], cache.length).block_until_ready()

    def expected_logits(self, built: Future[Llama]) -> Array:
        return _expected_logits(built.result(), self._state)

    def check(self, built: Future[Llama], compiled: Future[jax.stages.Compiled]) -> Checked:
        model, step = built.result(), compiled.result()
        weights = jax.tree.leaves(model)

        def call() -> list[Array]:
            self._state = step(weights, self._state)
            return [self._state.logits]

        runner = jax_runner(call)
        (logits,) = runner.results()
        error = float(relative_error(logits, self.expected_logits(built)))
        unread = 0 if model.config.tied_embeddings else model.ends.embedding.nbytes
        cache_bytes = sum(x.nbytes for x in jax.tree.leaves(self._state.cache.layers))
        bytes_a_step = model.nbytes - unread + cache_bytes
        return Checked(error, runner.repeat, STEPS_A_DISPATCH, bytes_a_step).in_runs_of(DISPATCHES)


def _race_one_model(
    config: Config, cases: Sequence[StepCase], field: dict[str, Contender], settings: Settings
) -> Iterator[Row]:
    progress(f"making the weights of {', '.join(field)}")
    with ThreadPoolExecutor(settings.jobs) as pool:
        models = {
            name: pool.submit(Llama, config, _random_tensor, field[name].quantization) for name in field
        }

    progress(f"compiling {len(cases) * len(field)} steps on {settings.jobs} threads")
    with ThreadPoolExecutor(settings.jobs) as pool:
        steps = {
            (case, name): pool.submit(_compile_step, case, field[name], models[name])
            for case in cases
            for name in field
        }

    for case in cases:
        # This waits until now, so as not to disturb XLA's tuning. What fails here fails again in its check.
        progress(f"{case.name}: compiling our kernels and the checks")
        heat = _Heat(case)
        with ThreadPoolExecutor(settings.jobs) as pool:
            pool.submit(heat.compile_attention)
            for built in (built for built in models.values() if not built.exception()):
                pool.submit(heat.expected_logits, built)
                for layer in _distinct_products(built.result()):
                    pool.submit(_compile_product, layer, case.batch)
        checks = {name: functools.partial(heat.check, models[name], steps[case, name]) for name in field}
        yield check_and_time(case.name, checks, TOLERANCE, settings.rounds)


def race(cases: Sequence[StepCase], formats: Sequence[Format], settings: Settings) -> Iterator[Row]:
    field = {
        f"{OURS} {f.name}": Contender(Quantization(f.name, f.block_size), causal_attention) for f in formats
    }
    field |= {name: peer for name, peer in PEERS.items() if name in settings.peers}
    for config in dict.fromkeys(case.config for case in cases):
        yield from _race_one_model(config, [case for case in cases if case.config == config], field, settings)
