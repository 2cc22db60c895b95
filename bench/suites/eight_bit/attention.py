"""Attention's forward pass with precision="8bit", beside 16 bits and cuDNN's FP8."""

import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array

import jax_fmha
from bench.harness.race import Checked, Pass, Settings, in_threads, race
from bench.harness.report import TFLOPS, Line, cell, table, times, title
from bench.harness.results import OURS, Row
from bench.harness.suite import Suite
from bench.suites.attention.cases import Case
from bench.suites.attention.workloads import formula
from jax_fmha._measure.arrays import QUICK_COMPILE, noise, relative_error
from jax_fmha._measure.timing import Runner, jax_runner

TOLERANCE = 0.03
USUAL, CUDNN = f"{OURS} 16-bit", "cudnn"

_CASES = [
    Case(1, 16_384, 16, 16, 128, causal=False),
    Case(1, 16_384, 16, 16, 128, causal=True),
    Case(1, 16_384, 8, 8, 256, causal=False),
    Case(1, 16_384, 32, 8, 128, causal=True),
    Case(4, 4096, 8, 8, 256, causal=False),
]


def _cudnn_fp8(query: Array, key: Array, value: Array, is_causal: bool) -> Array:
    from jax._src.cudnn import fused_attention_stablehlo as cudnn  # noqa: TID251

    # Weights and outputs are scaled up, out of FP8's subnormal range.
    scales = dict.fromkeys(cudnn.fp8_params_keys, 1.0) | {"scale_s": 256, "descale_s": 1 / 256, "scale_o": 32}
    output, *_ = cudnn.dot_product_attention(
        query,
        key,
        value,
        fp8_params={name: jnp.full((1, 1, 1, 1), x, jnp.float32) for name, x in scales.items()},  # type: ignore[arg-type]
        scale=query.shape[-1] ** -0.5,
        mask_type=cudnn.MaskType.CAUSAL if is_causal else cudnn.MaskType.NO_MASK,
        use_fp8=True,
    )
    return output


# Each one's function, the dtype of its operands, and what its output is multiplied by.
_CONTENDERS: dict[str, tuple[Callable[..., Array], str, float]] = {
    OURS: (functools.partial(jax_fmha.attention, precision="8bit"), "bfloat16", 1),
    USUAL: (jax_fmha.attention, "bfloat16", 1),
    CUDNN: (_cudnn_fp8, "float8_e4m3fn", 32),
}


def _operands(case: Case, dtype: str) -> list[Array]:
    heads = case.query_heads, case.key_heads, case.key_heads
    shapes = [(case.batch, case.length, count, case.head_dim) for count in heads]
    return [noise(seed, case.dtype, *shape).astype(dtype) for seed, shape in enumerate(shapes)]


def _compile(case: Case, name: str) -> jax.stages.Compiled:
    attend, dtype, _ = _CONTENDERS[name]
    types = jax.eval_shape(lambda: _operands(case, dtype))
    return jax.jit(functools.partial(attend, is_causal=case.causal)).lower(*types).compile()


def _compile_reference(case: Case) -> jax.stages.Compiled:
    @jax.default_matmul_precision("highest")
    def expected(*operands: Array) -> Array:
        return formula(*operands, is_causal=case.causal)

    return jax.jit(expected).lower(*jax.eval_shape(lambda: _operands(case, "float32"))).compile(QUICK_COMPILE)


def _measure(cases: Sequence[Case], settings: Settings) -> Iterator[Row]:
    names = [name for name in _CONTENDERS if name != CUDNN or name in settings.peers]
    references = in_threads("compiling the references", _compile_reference, zip(cases), settings)
    programs = in_threads(
        "compiling the programs", _compile, [(x, y) for x in cases for y in names], settings
    )

    def bind(case: Case, name: str) -> Runner:
        return jax_runner(
            functools.partial(programs[case, name].result(), *_operands(case, _CONTENDERS[name][1]))
        )

    ours = [(case, name) for case in cases for name in (OURS, USUAL)]
    in_threads("compiling our kernels", lambda *job: bind(*job).repeat(1), ours, settings)

    def check(case: Case, expected: Array, name: str) -> Checked:
        runner = bind(case, name)
        error = relative_error(jnp.asarray(runner.results()), expected * _CONTENDERS[name][2])
        return Checked(runner.repeat, {"output": float(error)}, {"flops": case.flops(Pass.FORWARD)})

    for case in cases:
        expected = references[case,].result()(*_operands(case, "float32"))
        row = Row(case.name, case.params, TOLERANCE)
        yield race(row, names, functools.partial(check, case, expected), settings.rounds)


def _lines(row: Row) -> Iterator[Line]:
    for name, entry in row.entries.items():
        cells = {"TFLOP/s": cell(row, name, TFLOPS), "error": f"{entry.errors['output']:.1%}"}
        speedup = "" if name == OURS else times(row.speedup(over=name))
        yield {"shape": row.params["shape"], "contender": title(name)}, cells | {"our speedup": speedup}


ATTENTION8 = Suite(_CASES, _measure, TFLOPS, lambda rows: [table(x for row in rows for x in _lines(row))])
