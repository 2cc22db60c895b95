"""The recipes for PyTorch's compiled `flex_attention`, with the same tables as ours."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import and_masks, create_block_mask, flex_attention

from bench.harness.race import Pass
from bench.suites.attention import recipes, variants
from bench.suites.attention.cases import Case
from bench.suites.attention.programs import require_only
from bench.suites.attention.torch_program import TorchProgram

Function = Callable[..., Tensor]

# Each variant is another compilation of one function, and PyTorch allows only 8 by default.
torch.compiler.config.recompile_limit = 64
_compiled = torch.compile(flex_attention, fullgraph=True, dynamic=False)


def _mask_mod(mask: variants.Mask, device: torch.device) -> Function:
    match mask:
        case variants.PrefixLM():
            lengths = torch.tensor(mask.lengths, dtype=torch.int32, device=device)
            return lambda b, h, p, j: (j <= p) | (j < lengths[b])
        case variants.Neighbourhood(height, width, size):
            radius = size // 2

            def near(own: Tensor, other: Tensor, extent: int) -> Tensor:
                return (own.clamp(radius, extent - 1 - radius) - other).abs() <= radius

            return lambda b, h, p, j: near(p // width, j // width, height) & near(p % width, j % width, width)
        case variants.BlockSparse(block_size=block_size):
            layout = torch.tensor(mask.layout(), device=device)
            return lambda b, h, p, j: layout[p // block_size, j // block_size]
        case variants.Chunked(size):
            return lambda b, h, p, j: p // size == j // size


def _t5_bias(table: Tensor, buckets: Tensor) -> Function:
    by_distance, reach = table[buckets].T.contiguous(), len(buckets) // 2
    return lambda score, b, h, p, j: score + by_distance[h, (j - p + reach).clamp(0, 2 * reach)]


@functools.cache
def _attention(case: Case, device: torch.device) -> Function:
    """What is made here, the block mask above all, is not timed."""
    masks = [_mask_mod(case.mask, device)] if case.mask else []
    if case.causal:
        masks.append(lambda b, h, p, j: j <= p)
    block_mask = None
    if masks:
        batch = case.batch if isinstance(case.mask, variants.PrefixLM) else None
        block_mask = create_block_mask(and_masks(*masks), batch, None, case.length, case.length, device)
    attend = functools.partial(
        _compiled, block_mask=block_mask, enable_gqa=case.key_heads != case.query_heads
    )
    if not case.t5:
        return attend
    buckets = torch.tensor(recipes.t5_buckets(case.t5.buckets, case.t5.max_distance, True), device=device)
    if case.t5.is_trained:
        return lambda query, key, value, table: attend(query, key, value, _t5_bias(table, buckets))
    table = torch.tensor(case.t5.table(case.query_heads), device=device)
    return functools.partial(attend, score_mod=_t5_bias(table, buckets))


def flex(case: Case, pass_: Pass) -> TorchProgram:
    require_only(case, "t5", "mask")
    # Both passes then share one compiled forward kernel, which also stores the LSE.
    return TorchProgram(functools.partial(_attention, case), case, pass_, always_requires_grad=True)
