"""A whole decoding step of the example's language model, at Llama-3-8B's sizes and with random weights."""

import dataclasses
import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from bench.harness.race import Checked, Settings, in_threads, race
from bench.harness.report import MILLISECONDS, Line, cell, table, times
from bench.harness.results import OURS, Row
from bench.harness.suite import Suite
from bench.suites.quantized_matmul.cases import FORMATS
from examples.llama.config import Config
from examples.llama.decoding import COMPILER_OPTIONS, STEPS_A_DISPATCH
from examples.llama.model import Attend, Block, Cache, Ends, Llama, Quantization, causal_attention
from jax_fmha._measure.arrays import QUICK_COMPILE, noise, relative_error
from jax_fmha._measure.timing import jax_runner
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


LLAMA_3_8B = Config(
    vocabulary=128_256,
    width=4096,
    mlp_width=14_336,
    layers=32,
    query_heads=32,
    key_heads=8,
    head_dim=128,
    longest_context=8192,
    rope_theta=500_000,
)
_CASES = [StepCase("llama3-8B", LLAMA_3_8B, batch, context=4096) for batch in (1, 16)]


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
    return (noise(seed, "float32", *shape) * deviation).astype(DTYPE)


def random_tensor(name: str, shape: tuple[int, ...]) -> Array:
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


def _compile_step(case: StepCase, contender: Contender, model: Llama) -> jax.stages.Compiled:
    weights, structure = jax.tree.flatten(model)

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
def float32_logits(ends: Ends, x: Array) -> Array:
    with jax.default_matmul_precision("highest"):
        return ends.logits(x[:, -1])


def _expected_logits(model: Llama, state: State) -> Array:
    """From the same weights with float32 activations, for which none of our kernels runs."""
    x, rotations = model.ends.embed(state.tokens, state.cache.length)
    x = x.astype(jnp.float32)
    for block, cached in zip(model.blocks, state.cache.layers, strict=True):
        x = _float32_block(block, x, rotations, cached, state.cache.length)
    return float32_logits(model.ends, x).block_until_ready()


def _warm_up_matmul(layer: QuantizedLinear, batch: int) -> None:
    x = jnp.zeros((batch, layer.in_features), DTYPE)
    jax.jit(QuantizedLinear.__call__)(layer, x).block_until_ready()


def _warm_up_attention(case: StepCase, cache: Cache) -> None:
    query = jnp.zeros((case.batch, 1, case.config.query_heads, case.config.head_dim), DTYPE)
    jax.jit(causal_attention)(query, *cache.layers[0], cache.length).block_until_ready()


def _warm_up(case: StepCase, state: State, models: Sequence[Llama], settings: Settings) -> None:
    """Compiles our kernels side by side, which a step's first call would do one after another."""
    jobs: list[Callable] = [functools.partial(_warm_up_attention, case, state.cache)]
    for model in models:
        jobs.append(functools.partial(_expected_logits, model, state))
        layers = (layer for part in (model.blocks[0], model.ends) for _, layer in nnx.iter_modules(part))
        jobs += (
            functools.partial(_warm_up_matmul, x, case.batch)
            for x in layers
            if isinstance(x, QuantizedLinear)
        )
    in_threads(f"{case.name}: compiling our kernels and the checks", lambda job: job(), zip(jobs), settings)


def _race(
    case: StepCase, models: Mapping[str, Future[Llama]], steps: Mapping[tuple, Future], settings: Settings
) -> Row:
    state = _first_state(
        case
    )  # The contenders share it, since at a large batch its cache rivals the weights.
    _warm_up(case, state, [built.result() for built in models.values() if not built.exception()], settings)

    def check(name: str) -> Checked:
        model, step = models[name].result(), steps[case, name].result()
        weights = jax.tree.leaves(model)

        def call() -> list[Array]:
            nonlocal state
            state = step(weights, state)
            return [state.logits]

        runner = jax_runner(call)
        (logits,) = runner.results()
        errors = {"logits": float(relative_error(logits, _expected_logits(model, state)))}
        unread = 0 if model.config.tied_embeddings else model.ends.embedding.nbytes
        cache_bytes = sum(x.nbytes for x in jax.tree.leaves(state.cache.layers))
        figures = {"bytes": model.nbytes - unread + cache_bytes}
        return Checked(runner.repeat, errors, figures, STEPS_A_DISPATCH, DISPATCHES)

    return race(Row(case.name, {"batch": case.batch}, TOLERANCE), models, check, settings.rounds)


def _measure(cases: Sequence[StepCase], settings: Settings) -> Iterator[Row]:
    (config,) = {case.config for case in cases}  # The cases share their weights.
    field = {
        f"{OURS} {f.name}": Contender(Quantization(f.name, f.block_size), causal_attention) for f in FORMATS
    } | settings.chosen(PEERS)

    def build(name: str) -> Llama:
        return Llama(config, random_tensor, field[name].quantization)

    def prepare(case: StepCase, name: str) -> jax.stages.Compiled:
        return _compile_step(case, field[name], models[name].result())

    models = {name: x for (name,), x in in_threads("making the weights", build, zip(field), settings).items()}
    steps = in_threads("compiling the steps", prepare, itertools.product(cases, field), settings)
    return (_race(case, models, steps, settings) for case in cases)


def _line(row: Row, name: str) -> Line:
    speedup = "" if name == CUDNN else f" ({times(row.speedup(name))})"
    weights = DTYPE if name == CUDNN else f"`{name.split()[-1]}`"
    return {"weights": weights}, {f"batch {row.params['batch']}, ms": cell(row, name, MILLISECONDS) + speedup}


def _tables(rows: Sequence[Row]) -> list[str]:
    return [table(_line(row, name) for row in rows for name in sorted(row.entries))]


LLAMA = Suite(_CASES, _measure, MILLISECONDS, _tables)
