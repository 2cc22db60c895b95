"""A model's loss and perplexity on a text."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from examples.llama.model import Llama


def cut_into_windows(tokens: Sequence[int], context: int) -> np.ndarray:
    """`[windows, context + 1]`. A window's last token is only a target, and the next one starts with it."""
    if len(tokens) <= context:
        raise ValueError(
            f"the text has {len(tokens):,} tokens, but a context of {context:,} needs {context + 1:,}"
        )
    return np.lib.stride_tricks.sliding_window_view(np.asarray(tokens, np.int32), context + 1)[::context]


def cut_like_llama_cpp(tokens: Sequence[int], context: int, begin: Sequence[int]) -> np.ndarray:
    """`[windows, context]`, with no overlap. The begin token, if there is one, replaces each one's first."""
    if not 3 <= context <= len(tokens):
        raise ValueError(
            f"the context must be from 3 to the text's {len(tokens):,} tokens, but is {context:,}"
        )
    windows = np.array(tokens[: len(tokens) // context * context], np.int32).reshape(-1, context)
    windows[:, : len(begin)] = begin
    return windows


@jax.jit
def _cross_entropy(logits: Array, targets: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def mean_loss(model: Llama, windows: Array | np.ndarray, unscored: int = 0) -> Array:
    """In nats per token. The first `unscored` positions only give the others their context."""
    return _cross_entropy(model(jnp.asarray(windows[:, :-1]))[:, unscored:], windows[:, 1 + unscored :])


def perplexity(model: Llama, windows: np.ndarray, unscored: int = 0) -> float:
    return math.exp(np.mean([float(mean_loss(model, window[None], unscored)) for window in windows]))
