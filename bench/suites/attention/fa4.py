"""FlashAttention-4, from the flash-attn-4 package, in PyTorch."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from flash_attn.cute import flash_attn_func, flash_attn_varlen_func
from torch import Tensor

from bench.harness.race import Pass, Skip
from bench.suites.attention.cases import Case
from bench.suites.attention.programs import require_16_bits, require_only
from bench.suites.attention.torch_program import TorchProgram


def _attention(case: Case, device: torch.device) -> Callable[..., Tensor]:
    window = case.local_window_size or (None, None)
    options = {"causal": case.causal, "window_size": window, "softcap": case.softcap or 0.0}
    if not case.packing:
        return lambda *operands: flash_attn_func(*operands, **options)[0]

    # As for FA3, the documents' bounds and the longest length are ready made.
    bounds = case.document_bounds()
    options |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), torch.tensor(bounds, device=device))
    options |= dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), int(np.diff(bounds).max()))

    def packed(*operands: Tensor) -> Tensor:
        output, _ = flash_attn_varlen_func(*(x.flatten(0, 1) for x in operands), **options)
        return output.unflatten(0, (case.batch, case.length))

    return packed


def fa4(case: Case, pass_: Pass) -> TorchProgram:
    require_16_bits(case)
    require_only(case, "window", "packing", "softcap")
    if max(case.head_dim, case.output_dim) > 256:
        raise Skip("it takes head dims of 256 at most")
    return TorchProgram(functools.partial(_attention, case), case, pass_, heads_first=False)
