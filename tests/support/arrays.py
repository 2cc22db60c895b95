"""Random arrays. Masks, biases and segments have the structures that make kernels skip tiles or not."""

import numpy as np


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def shape_with(axes, batch, heads, queries, keys):
    """A shape that broadcasts to [..., N, T, S], and is full on these of the axes "abnts": `b` is the last
    batch dim and `a` those before it. Leading dims of size 1 are left out."""
    letters = "a" * (len(batch) - 1) + "b" * bool(batch) + "nts"
    sizes = zip(letters, (*batch, heads, queries, keys), strict=True)
    shape = [size if letter in axes else 1 for letter, size in sizes]
    while shape and shape[0] == 1:
        shape.pop(0)
    return tuple(shape)


def mask(rng, shape):
    """Blocks of 128 x 128 are each hidden, full, speckled, or hidden but for about one cell."""
    *heads, rows, columns = (1, 1, *shape)
    blocks = (*heads, -(-rows // 128), -(-columns // 128))
    if blocks[-2:] == (1, 1):
        return (rng.random(shape) < 0.7) | (shape == ())
    density = rng.choice([0, 0, 1, 1, 0.6, 0.6, 2.0**-14], blocks)
    density[..., 0, 0] = 0.6
    return rng.random(shape) < density.repeat(128, -2).repeat(128, -1)[..., :rows, :columns].reshape(shape)


def segment_ids(rng, kind, batch, queries, keys):
    """Ids for the queries and the keys, which are equal where the lengths are.

    "packed": a few documents in order, then padding. "shuffled": runs of ids of any size, in any order, some
    negative and some repeated. "scattered": each token has one of many ids.
    """
    tokens = (np.arange(queries) + 0.5) / queries, (np.arange(keys) + 0.5) / keys
    length = max(queries, keys)
    found = [np.empty((*batch, size), np.int32) for size in (queries, keys)]
    for example in np.ndindex(batch):
        if kind == "packed":
            ids, ends = np.array([0, 1, 2, 3, -1]), np.sort(rng.random(4) ** 0.7)
        elif kind == "shuffled":
            ids = rng.permutation([7, 7, 0, 2**31 - 1, 2**31 - 1, 64 + 7, 2**16 + 7, -1, -(2**31)])
            ends = np.sort(rng.random(8))
        else:
            ids, ends = rng.integers(-1, length // 6 + 1, length), np.arange(1, length) / length
        for side, places in zip(found, tokens, strict=True):
            side[example] = ids[np.searchsorted(ends, places)]
    return tuple(found)


def lengths(rng, batch, size):
    """The first cuts the array short. Others may also be zero, or out of range."""
    found = rng.integers(size // 3, size + 1, batch)
    odd = rng.choice([0, -3, size, size + 50, size // 128 * 128], batch)
    found = np.where(rng.random(batch) < 0.3, odd, found).astype(np.int32)
    found.flat[:1] = rng.integers(size // 2, size) + (size == 1)
    return found


def past(lengths, size):
    """Which of `size` places lie past each length: [..., size]."""
    return np.arange(size) >= np.asarray(size if lengths is None else lengths)[..., None]
