"""The options of one call of an attention layer, in nnx or in linen."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from jax_fmha.flax._attention import required_keywords

Options = dict[str, Any]
Results = tuple[Array, ...]  # The output, and those of the residual and the max score that are asked for.

_SET_ELSEWHERE = {
    "layout": "the layer's inputs are [..., length, features], so leave it out",
    "dropout_rate": "give it to the layer's constructor, and turn it off with deterministic=True",
    "broadcast_dropout": "give it to the layer's constructor",
    "dropout_rng": "give the call rngs=nnx.Rngs(dropout=key)",  # A linen layer names this argument itself.
    "decode": "give it to the constructor, or use layer.clone(decode=True)",  # An nnx layer names this one.
}
_ABSENT_IF_NONE = "precision", "input_positions"


def checked(options: Options) -> Options:
    """The layer's `attention_fn` checks the others."""
    for name in options:
        if name in _SET_ELSEWHERE:
            raise TypeError(f"a call of the layer takes no {name}: {_SET_ELSEWHERE[name]}")
    return {name: x for name, x in options.items() if x is not None or name not in _ABSENT_IF_NONE}


def projections_precision(precision: Any) -> Any:
    """Flax's projections have no 8-bit products."""
    return None if precision == "8bit" else precision


def attend(
    attention_fn: Callable[..., Any], qkv: Sequence[Array], options: Options, required: tuple[str, ...] = ()
) -> Results:
    """`required` names the options that a wrapper must pass on."""
    token = required_keywords.set(required)
    try:
        results = attention_fn(*qkv, **options)
    finally:
        required_keywords.reset(token)
    return results if isinstance(results, tuple) else (results,)
