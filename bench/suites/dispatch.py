"""Chains of small calls, dispatched once a step as by a server, where the host can hold up the GPU."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

import jax_fmha
from bench.harness.report import MICROSECONDS, Line, Unit, cell, table, times
from bench.harness.results import OURS, Row
from bench.harness.suite import Suite
from bench.suites.dispatched.cases import Contender, Step, llama_layer
from bench.suites.dispatched.race import LOOP, race_steps
from bench.suites.quantized_matmul import contenders
from bench.suites.quantized_matmul.cases import DTYPES, FORMATS, INT8, NF4, Format
from bench.suites.quantized_matmul.contenders import CUBLAS, PLAIN

DOT = "jnp.dot"


def _ours(*formats: Format) -> dict[str, Contender]:
    return {
        f"{OURS} {x.name}": Contender(contenders.quantized(x), jax_fmha.quantized_matmul) for x in formats
    }


_WITH_DOT = _ours(NF4, INT8) | {DOT: Contender(PLAIN, jnp.dot)}
_WITH_CUBLAS = _ours(*FORMATS) | {
    CUBLAS: Contender(contenders.TRANSPOSED, contenders.dot_transposed, contenders.ONLY_CUBLAS)
}
_ATTENTION = {f"{OURS} attention": Contender(PLAIN, jax_fmha.attention)}
_HEADS = (1, 16, 4, 64)
_LLAMA_1B = ((2048, 3072), (2048, 2048), (2048, 16384), (8192, 2048))

_CASES = [
    *(
        Step("512x512-M1", _WITH_DOT, "bfloat16", (1, 512), ((512, 512),), 128, shared=x)
        for x in (False, True)
    ),
    *(
        Step(
            "attention",
            _ATTENTION,
            "bfloat16",
            _HEADS,
            (_HEADS, _HEADS),
            128,
            reference=jax.nn.dot_product_attention,
            shared=x,
        )
        for x in (False, True)
    ),
    Step("llama-1B", _WITH_DOT, "bfloat16", (1, 2048), _LLAMA_1B, 16, llama_layer, has_state=True),
    *(Step("4096x4096-M16", _WITH_CUBLAS, x, (16, 4096), ((4096, 4096),), 32) for x in DTYPES),
]


def _heading(name: str) -> str:
    return "cuBLAS" if name == CUBLAS else f"`{name.split()[-1]}`"


def _a_call(row: Row, name: str) -> str:
    return cell(row, name, Unit("", ",.1f", lambda entry: MICROSECONDS.of(entry) / row.params["layers"]))


def _host_lines(row: Row) -> Iterator[Line]:
    """With our time over `jnp.dot`'s."""
    for name in row.entries:
        ratio = f" ({times(row.speedup(DOT, over=name))})" if name != DOT and DOT in row.entries else ""
        operands = "shared by all calls" if row.params["shared"] else "each call's own"
        yield {"operands": operands}, {_heading(name): _a_call(row, name) + ratio}


def _state_lines(row: Row) -> Iterator[Line]:
    for name in (name for name in row.entries if not name.endswith(LOOP)):
        cells = {
            "a dispatch a step": cell(row, name, MICROSECONDS),
            "in a device loop": cell(row, name + LOOP, MICROSECONDS),
            "ratio": times(row.speedup(name + LOOP, over=name)),
        }
        yield {"weights": row.params["dtype"] if name == DOT else _heading(name)}, cells


def _cublas_lines(row: Row) -> Iterator[Line]:
    """With our speed-up."""
    for name in row.entries:
        ratio = "" if name == CUBLAS else f" ({times(row.speedup(name, CUBLAS))})"
        yield {"dtype": row.params["dtype"]}, {_heading(name): _a_call(row, name) + ratio}


def _tables(rows: Sequence[Row]) -> list[str]:
    lines: dict[object, list[Line]] = {_host_lines: [], _state_lines: [], _cublas_lines: []}
    for row in rows:
        has_cublas = CUBLAS in (*row.entries, *row.skipped)
        kind = _state_lines if row.params["has_state"] else _cublas_lines if has_cublas else _host_lines
        lines[kind] += kind(row)
    return [table(x) for x in lines.values()]


DISPATCH = Suite(_CASES, race_steps, MICROSECONDS, _tables)
