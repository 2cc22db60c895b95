"""The remedy for an unknown option of attention."""

import difflib
from collections.abc import Collection

# Other libraries' names. By spelling, `softmax_scale` is nearest to `softcap`, which would take its value.
_OUR_NAMES = {
    "attention_mask": "mask",
    "attn_bias": "bias",
    "attn_mask": "mask",
    "cache_seqlens": "key_value_seq_lengths",
    "dropout": "dropout_rate",
    "dropout_p": "dropout_rate",
    "logits_soft_cap": "softcap",
    "return_lse": "return_residual",
    "return_softmax_lse": "return_residual",
    "sliding_window": "local_window_size",
    "sm_scale": "scale",
    "softmax_scale": "scale",
    "window": "local_window_size",
}


def suggestion(name: str, allowed: Collection[str]) -> str:
    if name in _OUR_NAMES:
        return f"the nearest that jax_fmha has is {_OUR_NAMES[name]}"
    nearest = difflib.get_close_matches(name, allowed, 1)
    return f"did you mean {nearest[0]}?" if nearest else f"it takes {', '.join(sorted(allowed))}"
