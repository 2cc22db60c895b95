"""FlashAttention-3, from the flash-attn3-jax wheel."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from flash_attn3_jax import flash_mha, flash_mha_varlen
from jax import Array

from bench.harness.race import Pass, Skip
from bench.suites.attention.cases import Case
from bench.suites.attention.programs import JaxProgram, require_16_bits, require_only


def _packed(bounds: np.ndarray, *operands: Array, segment_ids: Array, **options: Any) -> Array:
    """It gets the documents' bounds and the longest length ready made, so its time holds none of that."""
    query, key, value = (x.reshape(-1, *x.shape[2:]) for x in operands)
    longest = int(np.diff(bounds).max())
    output = flash_mha_varlen(
        query, key, value, jnp.asarray(bounds), max_seqlen_q=longest, max_seqlen_k=longest, **options
    )
    return output.reshape(operands[0].shape)


def fa3(case: Case, pass_: Pass) -> JaxProgram:
    require_16_bits(case)
    require_only(case, "window", "packing")
    if (case.head_dim, case.output_dim) != (128, 128):
        raise Skip("the flash-attn3-jax wheel is built for head dim 128 only")
    attend = functools.partial(_packed, case.document_bounds()) if case.packing else flash_mha
    window = case.local_window_size or (-1, -1)
    return JaxProgram(functools.partial(attend, is_causal=case.causal, window_size=window), case, pass_)
