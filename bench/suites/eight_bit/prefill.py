"""The prefill of the example's language model, at Llama-3-8B's sizes and with random weights."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bench.harness.race import Checked, Settings, in_threads, race
from bench.harness.report import MILLISECONDS, Line, cell, table, times
from bench.harness.results import OURS, Row
from bench.harness.suite import Suite, each_case
from bench.suites.llama import CUDNN, DTYPE, LLAMA_3_8B, Contender, float32_logits, random_tensor
from examples.llama.config import Config
from examples.llama.model import Block, Cache, Llama, Quantization, causal_attention
from jax_fmha._measure.arrays import QUICK_COMPILE, relative_error
from jax_fmha._measure.timing import jax_runner

# Of the logits' relative error in the 2-norm. Rounding to FP8 through 32 narrow layers gives about 0.1.
TOLERANCE = 0.25
FORMATS = ("int8", "fp8", "int4")
OURS_IN_16_BITS = f"{OURS} {DTYPE}"


@dataclasses.dataclass(frozen=True)
class PrefillCase:
    label: str
    config: Config
    tokens: int

    @property
    def name(self) -> str:
        return f"{self.label}-T{self.tokens}"


def _jax_attention(
    query: Array, key: Array, value: Array, start: Array | None, precision: str | None = None, **options: Any
) -> Array:
    """The prompt fills the cache. As the reference for a model in 8 bits, it rounds nothing."""
    return jax.nn.dot_product_attention(query, key, value, is_causal=True, **options)


PEERS = {CUDNN: Contender(None, functools.partial(_jax_attention, implementation="cudnn"))}


@functools.partial(jax.jit, compiler_options=QUICK_COMPILE)
def _float32_block(block: Block, x: Array, rotations: Array) -> Array:
    with jax.default_matmul_precision("highest"):
        return block(x, rotations, None, None, _jax_attention)[0]


def _expected_logits(model: Llama, tokens: Array) -> Array:
    """From the same weights with float32 activations, for which none of our kernels runs."""
    x, rotations = model.ends.embed(tokens, None)
    x = x.astype(jnp.float32)
    for block in model.blocks:
        x = _float32_block(block, x, rotations)
    return float32_logits(model.ends, x)


def _checked(case: PrefillCase, contender: Contender, model: Llama) -> Checked:
    """As in `examples.generate`, each block is a call of its own."""
    tokens = jnp.arange(case.tokens, dtype=jnp.int32)[None] % case.config.vocabulary
    layers, start = model.empty_cache(1, case.tokens)

    def call() -> list[Array]:
        nonlocal layers
        logits, (layers, _) = model.extend(tokens, Cache(layers, start), contender.attend)
        return [logits]

    runner = jax_runner(call)
    error = relative_error(runner.results()[0], _expected_logits(model, tokens))
    return Checked(runner.repeat, {"logits": float(error)}, {})


def _race(case: PrefillCase, settings: Settings) -> Row:
    field = {OURS_IN_16_BITS: Contender(None, causal_attention)} | settings.chosen(PEERS)
    field |= {f"{OURS} {x}": Contender(Quantization(x, precision="8bit"), causal_attention) for x in FORMATS}
    build = functools.partial(Llama, case.config, random_tensor)
    models = in_threads("making the weights", build, ((x.quantization,) for x in field.values()), settings)

    def check(name: str) -> Checked:
        return _checked(case, field[name], models[(field[name].quantization,)].result())

    return race(Row(case.name, {"tokens": case.tokens}, TOLERANCE), field, check, settings.rounds)


def _line(row: Row, name: str) -> Line:
    """The speedup is over the faster of the two in 16 bits."""
    baselines = [x for x in (CUDNN, OURS_IN_16_BITS) if x in row.entries]
    fastest = min(baselines, key=lambda x: row.entries[x].seconds, default=None)
    speedup = "" if name in baselines else f" ({times(row.speedup(name, fastest))})"
    weights = DTYPE if name in baselines else f'`{name.split()[-1]}`, `precision="8bit"`'
    labels = {"weights": weights, "attention": "cuDNN" if name == CUDNN else OURS}
    return labels, {f"{row.params['tokens']:,} tokens, ms": cell(row, name, MILLISECONDS) + speedup}


def _tables(rows: Sequence[Row]) -> list[str]:
    return [table(_line(row, name) for row in rows for name in row.entries)]


PREFILL = Suite([PrefillCase("llama3-8B", LLAMA_3_8B, 4096)], each_case(_race), MILLISECONDS, _tables)
