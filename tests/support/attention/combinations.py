"""Seeded combinations of options, shapes and dtypes."""

import dataclasses
import random

from tests.support.attention.case import Case

FEATURES = (
    "is_causal", "window", "offset", "query_lengths", "key_lengths", "segments", "mask", "bias",
    "softcap", "alibi", "sinks", "dropout", "reproducible", "residual_gradient",
)  # fmt: skip

# Every way to broadcast; the commonest come more often.
AXES = [
    "ab" * b + "n" * n + "t" * t + "s" * s for b in (1, 0) for n in (1, 0) for t in (1, 0) for s in (1, 0)
]
AXES += ["abnts", "nts", "abts", "ats", "bnts", "ts", "bs"]

SHORT = [(1, 77), (5, 43), (239, 31), (64, 64), (113, 203), (128, 128), (192, 192), (257, 129), (77, 260)]
LONG = [(300, 300), (384, 640), (513, 513), (641, 301), (333, 777), (768, 768), (1024, 1024), (1100, 1037)]
SHORT_BATCHES_AND_HEADS = [
    ((2,), (4, 4)),
    ((3,), (6, 2)),
    ((2, 3), (4, 1)),
    ((), (8, 4)),
    ((2, 1, 2), (4, 2)),
]
LONG_BATCHES_AND_HEADS = [((2,), (2, 2)), ((2,), (3, 1)), ((), (4, 2)), ((2, 2), (1, 1))]


def with_features(rng, features, long, **fixed):
    """A case that has just these features. `rng` draws its shape and the features' values."""
    lengths = rng.choice(LONG if long else SHORT)
    batch_and_heads = rng.choice(LONG_BATCHES_AND_HEADS if long else SHORT_BATCHES_AND_HEADS)
    return of_sizes(rng, features, lengths, batch_and_heads, **fixed)


def of_sizes(rng, features, sizes, batch_and_heads, /, **fixed):
    """The same for given numbers of queries and keys, batch dims and heads."""
    (queries, keys), (batch, heads) = sizes, batch_and_heads
    if queries == 1 and "is_causal" in features:
        # Or one key would be all that is seen, and docs/reference/accuracy.md has the limit on such a row.
        features = features | {"offset"}
    values = {
        "is_causal": True,
        "window": rng.choice([keys // 3, (keys // 2, 0), (17, keys // 4), (keys // 5, 2**40), (128, 127)]),
        "offset": rng.choice(
            [keys - queries or 37, -(queries // 5) - 1 if queries > 1 else 9, "each", "each"]
        ),
        "segments": rng.choice(["packed", "packed", "shuffled", "shuffled", "scattered"]),
        "mask": rng.choice(AXES),
        "bias": rng.choice(AXES),
        "softcap": rng.choice([0.7, 2.5, 50.0]),
        "alibi": True,
        "sinks": True,
        "dropout": rng.choice([0.1, 0.25, 0.6]),
        "reproducible": True,
        "residual_gradient": True,
    }
    case = Case(
        queries,
        keys,
        batch=batch,
        heads=heads,
        lengths="q" * ("query_lengths" in features) + "k" * ("key_lengths" in features),
        broadcast_dropout="dropout" in features and rng.random() < 0.3,
        scale=rng.choice([None] * 6 + [0.2, -0.1]),
        **{name: x for name, x in values.items() if name in features},
    )
    return dataclasses.replace(case, **fixed)


def with_storage(rng, case):
    """In either layout, and mostly on a fused QKV if the shapes allow one."""
    can_fuse = case.queries == case.keys and case.value_dim is None
    return dataclasses.replace(case, layout=rng.choice(["BTNH", "BNTH"]), qkv=can_fuse and rng.random() < 0.7)


def with_more_arrays(rng, case):
    """Perhaps with the max score, and with more biases beside one. Those of keys alone are the commonest."""
    count = 0 if case.bias is None else rng.choice([0, 0, 1, 1, 2, 3])
    dtypes = "bfloat16", "float16", "float32"
    more = tuple((rng.choice([rng.choice(AXES), "abs"]), rng.choice(dtypes)) for _ in range(count))
    return dataclasses.replace(case, more_biases=more, max_score=rng.random() < 0.5)


def features_of(case):
    lengths = {"query_lengths": "q" in case.lengths, "key_lengths": "k" in case.lengths}
    plain = Case(case.queries, case.keys)
    return {x for x in FEATURES if (lengths[x] if x in lengths else getattr(case, x) != getattr(plain, x))}


HEAD_DIMS = [(64, None), (128, None), (256, None), (64, None), (128, None), (72, 200), (20, 7), (192, 128)]


def drawn(seed, count, head_dims=HEAD_DIMS):
    """Every other case is long enough for tiles to be skipped. Some have few features, and some most."""
    rng, of_calls = random.Random(seed), random.Random(f"calls {seed}")
    of_arrays = random.Random(f"arrays {seed}")
    for i in range(count):
        share = (0.75, 0.5, 0.25)[i % 3]
        features = {name for name in FEATURES if rng.random() < share}
        head_dim, value_dim = rng.choice(head_dims)
        fixed = {"dtype": rng.choice(["bfloat16", "float16"] * 3 + ["float32"])}
        if fixed["dtype"] == "float32":
            fixed["precision"] = rng.choice(["highest", "default"])
        if "bias" in features:
            fixed["bias_dtype"] = rng.choice([None, None, "float32", "float32", "float16", "bfloat16"])
            fixed["gradients"] = rng.choice([Case.gradients] * 4 + [("sinks",)])
        fixed["traced_scale"] = i % 5 == 3
        if "window" in features:
            fixed["traced_window"] = of_calls.choice(["", "", "", "l", "r", "lr"])
        case = with_features(rng, features, i % 2 == 0, head_dim=head_dim, value_dim=value_dim, **fixed)
        yield with_more_arrays(of_arrays, with_storage(of_calls, case))
