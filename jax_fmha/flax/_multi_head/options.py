"""The options of one call of an attention layer, in nnx or in linen."""

from typing import Any

from jax import Array

Options = dict[str, Any]

_SET_ELSEWHERE = {
    "layout": "the layer's inputs are [..., length, features], so leave it out",
    "dropout_rate": "give it to the layer's constructor, and turn it off with deterministic=True",
    "broadcast_dropout": "give it to the layer's constructor",
    "dropout_rng": "give the call rngs=nnx.Rngs(dropout=key)",  # A linen layer names this argument itself.
}


def check(options: Options) -> None:
    """The layer's `attention_fn` checks the others."""
    for name in options:
        if name in _SET_ELSEWHERE:
            raise TypeError(f"a call of the layer takes no {name}: {_SET_ELSEWHERE[name]}")


def split_results(results: Array | tuple[Array, ...]) -> tuple[Array, tuple[Array, ...]]:
    """The output, and those of the residual and the max score that the options ask for."""
    return (results[0], results[1:]) if isinstance(results, tuple) else (results, ())
