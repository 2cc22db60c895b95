"""The three ways to compute a problem. Each raises `Refusal`, or its library's own error, if it cannot."""

import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from jax_fmha._attention.api import attention
from jax_fmha._cli.bench import formula
from jax_fmha._cli.bench.problem import OPERANDS, Arrays, Problem

Contender = Callable[[Problem, Arrays], Array]
OURS = "jax_fmha"


class Refusal(Exception):
    """A contender cannot run the problem, for the reason given."""


def free_bytes() -> float:
    stats = jax.local_devices()[0].memory_stats()  # None with XLA's "platform" allocator.
    return stats["bytes_limit"] - stats["bytes_in_use"] if stats else math.inf


def check_room(what: str, needed: int) -> None:
    """An allocation that fails would first wait, and then fill the screen with XLA's log."""
    if needed > (free := free_bytes()):
        raise Refusal(
            f"out of memory: {what} {needed / 2**30:.1f} GiB, and there is room for {free / 2**30:.1f}"
        )


def _beyond_jax_nn(problem: Problem) -> list[str]:
    used = {
        "softcap": problem.softcap,
        "sinks": problem.sinks,
        "dropout": problem.dropout,
        "separate value dim": problem.value_dim != problem.head_dim,
    }
    return [name for name in used if used[name]]


def _jax_nn(problem: Problem, arrays: Arrays, implementation: Literal["cudnn", "xla"]) -> Array:
    """Uses the function's own options where it has them, and otherwise a dense mask or bias."""
    rows = jnp.arange(problem.length)
    options: dict[str, Any] = {x: arrays.get(x) for x in ("query_seq_lengths", "key_value_seq_lengths")}
    if not problem.has_offset:
        options |= {"is_causal": problem.causal, "local_window_size": problem.window}
    # A single query after a cache sees every filled key, so it needs no causal mask.
    if problem.segments or (
        problem.has_offset and (problem.window or (problem.causal and problem.length > 1))
    ):
        options["mask"] = formula.visible(problem, arrays, rows)
    if (bias := formula.with_alibi(problem, arrays, rows)) is not None:
        options["bias"] = bias.astype(problem.dtype) if implementation == "cudnn" else bias
    return jax.nn.dot_product_attention(
        *(arrays[x] for x in OPERANDS), implementation=implementation, **options
    )


def _ours(problem: Problem, arrays: Arrays) -> Array:
    arguments: dict[str, Any] = problem.options() | arrays
    return attention(**arguments)


def _cudnn(problem: Problem, arrays: Arrays) -> Array:
    if missing := _beyond_jax_nn(problem):
        raise Refusal(f"jax.nn.dot_product_attention has no {' and no '.join(missing)}")
    if problem.dtype == "float32":
        raise Refusal("cuDNN's attention takes no float32")
    return _jax_nn(problem, arrays, "cudnn")


def _xla(problem: Problem, arrays: Arrays) -> Array:
    check_room("the scores alone take", 4 * problem.scores)  # Even compiling allocates them, to tune matmuls.
    with jax.default_matmul_precision("highest" if problem.precision == "highest" else None):
        if _beyond_jax_nn(problem):
            return formula.dense(problem, arrays, jnp.arange(problem.length))
        return _jax_nn(problem, arrays, "xla")


CONTENDERS: dict[str, Contender] = {OURS: _ours, "cuDNN": _cudnn, "XLA": _xla}
