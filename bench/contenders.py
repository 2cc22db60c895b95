"""jax_fmha and its peers. A peer is imported only when it is asked for."""

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jax_fmha
from bench.cases import Case, Pass
from bench.programs import JaxProgram, Prepare, Program, Skip, reason_for

OURS = "ours"
UNFUSED_PEERS = ("xla",)  # They store the scores, in quadratic memory.

# XLA tunes its products by running them at full size, so only one such compilation fits at a time.
_XLA_TUNING = threading.Lock()


def ours(case: Case, pass_: Pass, **options: Any) -> JaxProgram:
    return JaxProgram(functools.partial(jax_fmha.attention, is_causal=case.causal, **options), case, pass_)


def _require_16_bits(case: Case) -> None:
    if jnp.dtype(case.dtype).itemsize != 2:
        raise Skip(f"it does not take {case.dtype}")


def _cudnn_with_value_dim(case: Case, pass_: Pass) -> JaxProgram:
    # The public function insists that the value has the key's shape; the one beneath it does not.
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention  # noqa: TID251

    mask_type = MaskType.CAUSAL if case.causal else MaskType.NO_MASK
    attend = functools.partial(dot_product_attention, scale=case.head_dim**-0.5, mask_type=mask_type)
    return JaxProgram(attend, case, pass_)


def cudnn(case: Case, pass_: Pass) -> JaxProgram:
    _require_16_bits(case)
    if case.output_dim != case.head_dim:
        return _cudnn_with_value_dim(case, pass_)
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=case.causal, implementation="cudnn")
    return JaxProgram(attend, case, pass_)


def _memory_limit() -> float:
    return (jax.devices()[0].memory_stats() or {}).get("bytes_limit", float("inf"))


def _xla_attention(case: Case, query: Array, key: Array, value: Array) -> Array:
    # JAX's function takes one head dim, so the narrower operands are padded with zeros.
    def widen(x: Array) -> Array:
        missing = max(case.head_dim, case.output_dim) - x.shape[-1]
        return jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, missing))) if missing else x

    query, key, value = map(widen, (query, key, value))
    output = jax.nn.dot_product_attention(
        query, key, value, scale=case.head_dim**-0.5, is_causal=case.causal, implementation="xla"
    )
    return output[..., : case.output_dim]


def xla(case: Case, pass_: Pass) -> JaxProgram:
    # Scores in float32 and probabilities in the inputs' type; training holds the gradients of both too.
    bytes_a_score = (4 + jnp.dtype(case.dtype).itemsize) * (2 if pass_ is Pass.TRAINING else 1)
    needed = case.batch * case.query_heads * case.length**2 * bytes_a_score
    # JAX's pool grows in separate regions, so one buffer cannot count on more than half of it.
    if needed > (room := _memory_limit() / 2):
        raise Skip(f"its scores need about {needed / 1e9:.0f} GB, and there is room for {room / 1e9:.0f} GB")
    with _XLA_TUNING:
        return JaxProgram(functools.partial(_xla_attention, case), case, pass_)


def _load_torch(backend: str) -> Prepare:
    import torch
    from torch.nn.attention import SDPBackend

    from bench.torch_program import TorchProgram

    if not torch.cuda.is_available():
        raise Skip("PyTorch finds no GPU")
    return functools.partial(TorchProgram, getattr(SDPBackend, backend))


def _load_fa2() -> Prepare:
    prepare = _load_torch("FLASH_ATTENTION")

    # PyTorch's own refusal says only that it has no kernel.
    def fa2(case: Case, pass_: Pass) -> Program:
        _require_16_bits(case)
        if case.head_dim != case.output_dim or case.head_dim > 256:
            raise Skip("it needs one head dim for keys and values, of 256 at most")
        return prepare(case, pass_)

    return fa2


def _load_efficient() -> Prepare:
    prepare = _load_torch("EFFICIENT_ATTENTION")

    def efficient(case: Case, pass_: Pass) -> Program:
        if case.key_heads != case.query_heads:
            raise Skip("it does not take grouped query heads")
        return prepare(case, pass_)

    return efficient


def _load_fa3() -> Prepare:
    from flash_attn3_jax import flash_mha

    def fa3(case: Case, pass_: Pass) -> Program:
        _require_16_bits(case)
        if (case.head_dim, case.output_dim) != (128, 128):
            raise Skip("the flash-attn3-jax wheel is built for head dim 128 only")
        return JaxProgram(functools.partial(flash_mha, is_causal=case.causal), case, pass_)

    return fa3


PEERS: dict[str, Callable[[], Prepare]] = {
    "cudnn": lambda: cudnn,
    "fa2": _load_fa2,
    "xla": lambda: xla,
    "fa3": _load_fa3,
    "efficient": _load_efficient,  # PyTorch's memory-efficient kernel.
}


def _unavailable(reason: str) -> Prepare:
    def refuse(case: Case, pass_: Pass) -> Program:
        raise Skip(reason)

    return refuse


def load_peers(names: Iterable[str]) -> dict[str, Prepare]:
    """A peer that cannot be imported skips every case, and says why."""
    peers = {}
    for name in names:
        try:
            peers[name] = PEERS[name]()
        except Exception as error:
            peers[name] = _unavailable(reason_for(error))
    return peers
