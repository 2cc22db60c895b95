"""jax_fmha and its peers: how each stores the experts, and how it multiplies by them."""

import functools
from collections.abc import Callable

import jax

import jax_fmha
from bench.harness.chain import Plan
from bench.harness.race import Settings
from bench.harness.results import OURS
from bench.suites.quantized_matmul.contenders import ONLY_CUBLAS, PLAIN, quantized
from bench.suites.ragged_matmul.cases import FORMAT, Contender, RaggedCase

_OVERHEAD_SECONDS = 8e-6


def ours(case: RaggedCase) -> Contender:
    return Contender(
        quantized(FORMAT), jax_fmha.quantized_ragged_dot, case.plan(FORMAT.bits, _OVERHEAD_SECONDS)
    )


def xla(case: RaggedCase) -> Contender:
    """It multiplies each row by every expert, so a short chain is long enough, and reads all of them."""
    return Contender(PLAIN, jax.lax.ragged_dot, Plan(operands=2, length=2, laps=4), ONLY_CUBLAS)


def tokamax(weights: str, tiled: bool, case: RaggedCase) -> Contender:
    from bench.suites.ragged_matmul.tokamax_peer import contender

    return contender(case, weights, tiled)


PEERS: dict[str, Callable[[RaggedCase], Contender]] = {"xla": xla} | {
    f"tokamax {weights}{' tiled' * tiled}": functools.partial(tokamax, weights, tiled)
    for weights in ("bf16", "int8", "int4")
    for tiled in (False, True)
}


def field(settings: Settings) -> dict[str, Callable[[RaggedCase], Contender]]:
    return {OURS: ours} | {name: make for name, make in PEERS.items() if name.split()[0] in settings.peers}
