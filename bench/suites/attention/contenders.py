"""jax_fmha and its peers. A peer is imported only when it is asked for."""

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_fmha
from bench.suites.attention.cases import Case, Pass
from bench.suites.attention.programs import JaxProgram, Prepare, Program, Skip, reason_for

OURS = "ours"
UNFUSED_PEERS = ("xla",)  # They store the scores, in quadratic memory.

# XLA tunes its products by running them at full size, so only one such compilation fits at a time.
_XLA_TUNING = threading.Lock()


def ours(case: Case, pass_: Pass, **options: Any) -> JaxProgram:
    own = {
        "local_window_size": case.local_window_size,
        "softcap": case.softcap,
        "dropout_rate": case.dropout_rate,
    }
    options = {name: value for name, value in own.items() if value} | options
    if case.alibi:
        options["alibi_slopes"] = case.alibi_slopes()
    return JaxProgram(functools.partial(jax_fmha.attention, is_causal=case.causal, **options), case, pass_)


def _require_16_bits(case: Case) -> None:
    if jnp.dtype(case.dtype).itemsize != 2:
        raise Skip(f"it does not take {case.dtype}")


def _require_only(case: Case, *known: str) -> None:
    if unknown := [name for name in case.options if name not in known]:
        raise Skip(f"it has no {' or '.join(unknown)}")


def _jax_attention(
    case: Case,
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    *,
    segment_ids: Array | None = None,
    **options: Any,
) -> Array:
    """`jax.nn.dot_product_attention`, which knows packing only as a dense mask."""
    return jax.nn.dot_product_attention(
        query,
        key,
        value,
        bias,
        mask=None if segment_ids is None else segment_ids[:, None, :, None] == segment_ids[:, None, None, :],
        scale=case.head_dim**-0.5,
        is_causal=case.causal,
        local_window_size=case.local_window_size,
        **options,
    )


def _cudnn_beneath_jax(case: Case, pass_: Pass) -> JaxProgram:
    # The public function has no dropout, and insists that the value has the key's shape.
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention  # noqa: TID251

    _require_only(case, "bias", "dropout_rate")
    if jax.default_backend() != "gpu":  # JAX's own error for this need not name the cause.
        raise Skip("cuDNN needs a GPU")
    mask_type = MaskType.CAUSAL if case.causal else MaskType.NO_MASK

    # It takes no key: its seed is a constant of the program.
    def attend(*operands: Any, dropout_rng: Array | None = None) -> Array:
        return dot_product_attention(
            *operands, scale=case.head_dim**-0.5, mask_type=mask_type, dropout_rate=case.dropout_rate
        )

    return JaxProgram(attend, case, pass_)


def cudnn(case: Case, pass_: Pass) -> JaxProgram:
    _require_16_bits(case)
    if case.output_dim != case.head_dim or case.dropout_rate:
        return _cudnn_beneath_jax(case, pass_)
    _require_only(case, "window", "packing", "bias")
    return JaxProgram(functools.partial(_jax_attention, case, implementation="cudnn"), case, pass_)


def _memory_limit() -> float:
    return (jax.devices()[0].memory_stats() or {}).get("bytes_limit", float("inf"))


def _xla_attention(
    case: Case, query: Array, key: Array, value: Array, *bias: Array, **keywords: Any
) -> Array:
    # JAX's function takes one head dim, so the narrower operands are padded with zeros.
    def widen(x: Array) -> Array:
        missing = max(case.head_dim, case.output_dim) - x.shape[-1]
        return jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, missing))) if missing else x

    query, key, value = map(widen, (query, key, value))
    output = _jax_attention(case, query, key, value, *bias, implementation="xla", **keywords)
    return output[..., : case.output_dim]


def _xla_capped_attention(case: Case, query: Array, key: Array, value: Array) -> Array:
    """JAX's function has no softcap, so this is the formula that models with one write out."""
    assert case.softcap
    grouped = query.reshape(case.batch, case.length, case.key_heads, -1, case.head_dim)
    scores = jnp.einsum("btkgh,bskh->bkgts", grouped, key, preferred_element_type=jnp.float32)
    scores = case.softcap * jnp.tanh(scores * (case.head_dim**-0.5 / case.softcap))
    if case.causal:
        scores = jnp.where(jnp.tri(case.length, dtype=bool), scores, -jnp.inf)
    output = jnp.einsum("bkgts,bskh->btkgh", jax.nn.softmax(scores).astype(value.dtype), value)
    return output.reshape(*query.shape[:-1], case.output_dim)


def xla(case: Case, pass_: Pass) -> JaxProgram:
    _require_only(case, *(("softcap",) if case.softcap else ("window", "packing", "bias")))
    attend: Callable[..., Array] = _xla_capped_attention if case.softcap else _xla_attention
    # Scores in float32 and probabilities in the inputs' type; training holds the gradients of both too.
    bytes_a_score = (4 + jnp.dtype(case.dtype).itemsize) * (2 if pass_ is Pass.TRAINING else 1)
    needed = case.batch * case.query_heads * case.length**2 * bytes_a_score
    # JAX's pool grows in separate regions, so one buffer cannot count on more than half of it.
    if needed > (room := _memory_limit() / 2):
        raise Skip(f"its scores need about {needed / 1e9:.0f} GB, and there is room for {room / 1e9:.0f} GB")
    with _XLA_TUNING:
        return JaxProgram(functools.partial(attend, case), case, pass_)


def _require_torch_on_gpu() -> None:
    import torch

    if not torch.cuda.is_available():
        raise Skip("PyTorch finds no GPU")


def _load_torch(backend: str) -> Prepare:
    _require_torch_on_gpu()
    from torch.nn.attention import SDPBackend

    from bench.suites.attention.torch_program import TorchProgram

    return functools.partial(TorchProgram, getattr(SDPBackend, backend))


def _load_fa2() -> Prepare:
    prepare = _load_torch("FLASH_ATTENTION")

    # PyTorch's own refusal says only that it has no kernel.
    def fa2(case: Case, pass_: Pass) -> Program:
        _require_16_bits(case)
        _require_only(case, "dropout_rate")
        if case.head_dim != case.output_dim or case.head_dim > 256:
            raise Skip("it needs one head dim for keys and values, of 256 at most")
        return prepare(case, pass_)

    return fa2


def _load_efficient() -> Prepare:
    prepare = _load_torch("EFFICIENT_ATTENTION")

    def efficient(case: Case, pass_: Pass) -> Program:
        _require_only(case, "dropout_rate")
        if case.key_heads != case.query_heads:
            raise Skip("it does not take grouped query heads")
        return prepare(case, pass_)

    return efficient


def _load_flex() -> Prepare:
    _require_torch_on_gpu()
    from bench.suites.attention.flex import FlexProgram

    def flex(case: Case, pass_: Pass) -> Program:
        _require_only(case, "t5", "mask")
        return FlexProgram(case, pass_)

    return flex


def _load_fa3() -> Prepare:
    from flash_attn3_jax import flash_mha, flash_mha_varlen

    # It gets the documents' bounds and the longest length ready made, so its time holds none of that work.
    def packed(bounds: np.ndarray, *operands: Array, segment_ids: Array, **options: Any) -> Array:
        query, key, value = (x.reshape(-1, *x.shape[2:]) for x in operands)
        longest = int(np.diff(bounds).max())
        output = flash_mha_varlen(
            query, key, value, jnp.asarray(bounds), max_seqlen_q=longest, max_seqlen_k=longest, **options
        )
        return output.reshape(operands[0].shape)

    def fa3(case: Case, pass_: Pass) -> Program:
        _require_16_bits(case)
        _require_only(case, "window", "packing")
        if (case.head_dim, case.output_dim) != (128, 128):
            raise Skip("the flash-attn3-jax wheel is built for head dim 128 only")
        attend = functools.partial(packed, case.document_bounds()) if case.packing else flash_mha
        window = case.local_window_size or (-1, -1)
        return JaxProgram(functools.partial(attend, is_causal=case.causal, window_size=window), case, pass_)

    return fa3


PEERS: dict[str, Callable[[], Prepare]] = {
    "cudnn": lambda: cudnn,
    "fa2": _load_fa2,
    "xla": lambda: xla,
    "fa3": _load_fa3,
    "efficient": _load_efficient,  # PyTorch's memory-efficient kernel.
    "flex": _load_flex,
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
