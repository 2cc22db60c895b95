"""The dropout pattern by its definition, cell by cell, in NumPy. It shares no code with the product."""

import jax
import numpy as np


def philox(counter, key, rounds=7):
    """Philox4x32 of Random123. The words are arrays that broadcast."""
    c, k = ([np.asarray(word, np.uint64) for word in words] for words in (counter, key))
    for _ in range(rounds):
        (high0, low0), (high2, low2) = divmod(c[0] * 0xD2511F53, 2**32), divmod(c[2] * 0xCD9E8D57, 2**32)
        c = [high2 ^ c[1] ^ k[0], low2, high0 ^ c[3] ^ k[1], low0]
        k = [(k[0] + 0x9E3779B9) % 2**32, (k[1] + 0xBB67AE85) % 2**32]
    return c


@jax.jit
def _seed(rng, example, head):
    return jax.random.bits(jax.random.fold_in(jax.random.fold_in(rng, example), head), (2,), np.uint32)


def kept(rng, rate, batch, heads, rows, keys):
    """Which weights stay, as bools [*batch, heads, len(rows), keys]."""
    i, j = np.asarray(rows)[:, None], np.arange(keys)[None, :]
    counter = j // 16 * 4 + j % 8 // 2, i // 16 * 8 + i % 8, 0, 0
    numbers = np.empty((int(np.prod(batch)), heads, i.size, keys), np.uint16)
    for example, head in np.ndindex(numbers.shape[:2]):
        words = philox(counter, np.asarray(_seed(rng, example, head)))
        word = np.choose(j // 8 % 2 * 2 + i // 8 % 2, words)
        numbers[example, head] = np.where(j % 2 == 0, word % 65536, word // 65536)
    return numbers.reshape(*batch, *numbers.shape[1:]) >= min(np.round(rate * 65536), 65535)
