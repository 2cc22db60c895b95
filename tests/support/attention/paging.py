"""Lays a case's keys and values out as a server would, in a pool of pages."""

import numpy as np

FAR = np.array([-1, -(2**31), 2**31 - 1, 10**6], np.int32)


def as_contiguous(case):
    """The options with which `attention` gives what `paged_attention` should."""
    options = case.options()
    filled = options["key_value_seq_lengths"].clip(0, case.keys)
    queries = np.clip(options.get("query_seq_lengths", case.queries), 0, case.queries)
    return options | {"query_offset": (filled - queries).astype(np.int32)}


def paged(case, inputs, page_size):
    """The operands and options of `paged_attention`. Pages are shuffled. Every slot that no query sees holds
    NaN, and an entry for a page of such slots is out of range or another example's."""
    rng, options = np.random.default_rng([case.seed, 3]), as_contiguous(case)
    lengths, offsets = options.pop("key_value_seq_lengths"), options.pop("query_offset")
    left = case.keys if case.window is None else np.broadcast_to(case.window, 2)[0]
    places = np.arange(case.keys)
    seen = (places < lengths[..., None]) & (places >= offsets[..., None] - left)
    used = seen.reshape(*case.batch, -1, page_size).any(-1)
    pages = used.sum() + 3
    table = rng.choice([*FAR, 0, pages - 1, pages], used.shape).astype(np.int32)
    table[used] = rng.permutation(pages)[:-3]

    def pool(x):
        found = np.full((pages, page_size, *x.shape[-2:]), np.nan, x.dtype)
        rows = np.where(seen[..., None, None], x, np.array(np.nan, x.dtype))
        found[table[used]] = rows.reshape(*used.shape, *found.shape[1:])[used]
        return found

    del options["is_causal"]
    return (inputs[0], pool(inputs[1]), pool(inputs[2]), table, lengths), options
