"""jax_fmha and its peers. A peer is imported only when it is asked for."""

import functools
import pkgutil
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jax_fmha
from bench.harness.race import Pass, Skip
from bench.suites.attention.cases import Case
from bench.suites.attention.programs import JaxProgram, Prepare, require_16_bits, require_only

UNFUSED_PEERS = ("xla",)  # They store the scores, in quadratic memory.

# XLA autotunes its matmuls by running them at full size, so only one such compilation fits at a time.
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


def _jax_attention(case: Case, *operands: Any, segment_ids: Array | None = None, **options: Any) -> Array:
    """`jax.nn.dot_product_attention`, which knows packing only as a dense mask."""
    if segment_ids is not None:
        options["mask"] = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    options |= {"scale": case.head_dim**-0.5, "local_window_size": case.local_window_size}
    return jax.nn.dot_product_attention(*operands, is_causal=case.causal, **options)


def _cudnn_beneath_jax(case: Case, pass_: Pass) -> JaxProgram:
    # The public function has no dropout, and insists that the value has the key's shape.
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention  # noqa: TID251

    require_only(case, "bias", "dropout_rate")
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
    require_16_bits(case)
    if case.output_dim != case.head_dim or case.dropout_rate:
        return _cudnn_beneath_jax(case, pass_)
    require_only(case, "window", "packing", "bias")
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
    require_only(case, *(("softcap",) if case.softcap else ("window", "packing", "bias")))
    attend: Callable[..., Array] = _xla_capped_attention if case.softcap else _xla_attention
    # Scores in float32 and probabilities in the inputs' type; training holds the gradients of both too.
    bytes_a_score = (4 + jnp.dtype(case.dtype).itemsize) * (2 if pass_ is Pass.TRAINING else 1)
    needed = case.batch * case.query_heads * case.length**2 * bytes_a_score
    # JAX's pool grows in separate regions, so one buffer cannot count on more than half of it.
    if needed > (room := _memory_limit() / 2):
        raise Skip(f"its scores need about {needed / 1e9:.0f} GB, and there is room for {room / 1e9:.0f} GB")
    with _XLA_TUNING:
        return JaxProgram(functools.partial(attend, case), case, pass_)


# Each peer's `Prepare` function, by module and name.
PEERS = {
    "cudnn": "contenders:cudnn",
    "fa2": "torch_program:fa2",
    "xla": "contenders:xla",
    "fa3": "fa3:fa3",
    "fa4": "fa4:fa4",
    "tokamax": "tokamax_peer:fastest_tiling",
    "efficient": "torch_program:efficient",  # PyTorch's memory-efficient kernel.
    "flex": "flex:flex",
}


def load_peer(name: str) -> Prepare:
    return pkgutil.resolve_name(f"{__package__}.{PEERS[name]}")
