"""jax_fmha and its peers. A peer is imported only when it is asked for."""

import functools
import threading
from collections.abc import Callable, Collection

import jax

import jax_fmha
from bench.cases import Case, Pass
from bench.programs import JaxProgram, Prepare, Program, Skip, reason_for

OURS = "ours"

# Scores in float32 and probabilities in bfloat16; training holds the gradients of both too.
_XLA_BYTES_A_SCORE = {Pass.FORWARD: 6, Pass.TRAINING: 12}
# XLA tunes its products by running them at full size, so only one such compilation fits at a time.
_XLA_TUNING = threading.Lock()


def ours(case: Case, pass_: Pass) -> JaxProgram:
    return JaxProgram(functools.partial(jax_fmha.attention, is_causal=case.causal), case, pass_)


def cudnn(case: Case, pass_: Pass) -> JaxProgram:
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=case.causal, implementation="cudnn")
    return JaxProgram(attend, case, pass_)


def _memory_limit() -> float:
    return (jax.devices()[0].memory_stats() or {}).get("bytes_limit", float("inf"))


def xla(case: Case, pass_: Pass) -> JaxProgram:
    needed = case.batch * case.query_heads * case.length**2 * _XLA_BYTES_A_SCORE[pass_]
    # JAX's pool grows in separate regions, so one buffer cannot count on more than half of it.
    if needed > (room := _memory_limit() / 2):
        raise Skip(f"its scores need about {needed / 1e9:.0f} GB, and there is room for {room / 1e9:.0f} GB")
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=case.causal, implementation="xla")
    with _XLA_TUNING:
        return JaxProgram(attend, case, pass_)


def _load_fa2() -> Prepare:
    import torch

    from bench.torch_program import TorchProgram

    if not torch.cuda.is_available():
        raise Skip("PyTorch finds no GPU")
    return TorchProgram


def _load_fa3() -> Prepare:
    from flash_attn3_jax import flash_mha

    def fa3(case: Case, pass_: Pass) -> Program:
        if case.head_dim != 128:
            raise Skip("the flash-attn3-jax wheel is built for head dim 128 only")
        return JaxProgram(functools.partial(flash_mha, is_causal=case.causal), case, pass_)

    return fa3


PEERS: dict[str, Callable[[], Prepare]] = {
    "cudnn": lambda: cudnn,
    "fa2": _load_fa2,
    "xla": lambda: xla,
    "fa3": _load_fa3,
}


def _unavailable(reason: str) -> Prepare:
    def refuse(case: Case, pass_: Pass) -> Program:
        raise Skip(reason)

    return refuse


def load(peers: Collection[str]) -> dict[str, Prepare]:
    """Ours, then the chosen peers. One that cannot be imported skips every case, and says why."""
    contenders: dict[str, Prepare] = {OURS: ours}
    for name in filter(peers.__contains__, PEERS):
        try:
            contenders[name] = PEERS[name]()
        except Exception as error:
            contenders[name] = _unavailable(reason_for(error))
    return contenders
