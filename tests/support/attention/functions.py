"""Functions for `score_mod` and `mask_mod`. Each first takes `t`, the arrays that it would close over."""

import functools
import math
import random
import types

import jax
import jax.numpy as jnp
import numpy as np

ROLES = "score_mod", "mask_mod"


def tables(rng, batch, heads, keys):
    examples = math.prod(batch)
    return {
        "table_weights": rng.standard_normal((41, heads), np.float32),
        "table_gates": rng.standard_normal((examples, keys)).astype(jnp.bfloat16),
        "table_ids": np.sort(rng.integers(-3, 4, (examples, keys))).astype(np.int8),
        "table_blocks": rng.random((heads, 9, 9)) < 0.6,
    }


def _namespace(arrays):
    return types.SimpleNamespace(
        **{name.removeprefix("table_"): jnp.asarray(x) for name, x in arrays.items()}
    )


def closed(options):
    """The keywords of `attention`: the functions close over the options that are named `table_*`."""
    arrays = {name: x for name, x in options.items() if name.startswith("table_")}
    functions = {
        role: functools.partial(options[role], _namespace(arrays)) for role in ROLES if role in options
    }
    return {name: x for name, x in options.items() if name not in arrays} | functions


def on_all_cells(function, arrays, positions, shape, scores=None):
    """In plain JAX and float64, for cells [..., N, T, S]. With scores, it also gives the pull-back to them
    and to the float arrays."""
    *batch, heads, _, keys = shape
    indices = (
        np.arange(math.prod(batch)).reshape(*batch, 1, 1, 1),
        np.arange(heads)[:, None, None],
        positions,
        np.arange(keys),
    )
    indices = [np.broadcast_to(x, shape).ravel().astype(np.int32) for x in indices]
    floats = {name: x.astype(np.float64) for name, x in arrays.items() if x.dtype.kind in "fV"}

    @jax.jit
    def on_cells(indices, floats, *scores):
        one = functools.partial(function, _namespace(arrays | floats))
        return jax.vmap(one)(*scores, *indices).reshape(shape)

    def in_float64(call, *operands):
        with jax.enable_x64(), jax.numpy_dtype_promotion("standard"), jax.default_device("cpu"):
            return call(*operands)

    if scores is None:
        return np.asarray(in_float64(on_cells, indices, floats))
    values, pull_back = in_float64(
        jax.vjp, functools.partial(on_cells, indices), floats, scores.ravel().astype(np.float64)
    )

    def pulled_back(d_values):
        d_floats, d_scores = jax.tree.map(np.asarray, in_float64(pull_back, d_values.astype(values.dtype)))
        return d_scores.reshape(shape), d_floats

    return np.asarray(values), pulled_back


def _at(x, *indices):
    """Plain JAX drops the gradient of a read that it clamps."""
    return x[tuple(jnp.clip(i, 0, size - 1) for i, size in zip(indices, x.shape, strict=True))]


def _float(x):
    return x.astype(jnp.float32)


# By the kind of the result, then of each operand: "i" for an integer, "b" a bool, "f" a float, "t" the
# arrays. Only exact values are compared or rounded, so that float32 and float64 take the same branches.
_FORMS = {
    "i": [
        ("ii", jnp.add), ("ii", jnp.subtract), ("ii", jnp.subtract), ("ii", jnp.minimum), ("ii", jnp.maximum),
        ("ii", jnp.bitwise_xor), ("i", jnp.abs), ("bii", jnp.where), ("i", lambda a: a // 48),
        ("i", lambda a: a % -37), ("i", lambda a: 3 * a - 100), ("i", lambda a: a >> 2),
        ("ii", lambda a, b: a // (b % 5 - 2)), ("i", lambda a: jnp.clip(a, -20, 90)),
        ("i", lambda a: (_float(a) * -0.375).astype(jnp.int32)),
        ("tii", lambda t, a, b: 40 * t.ids[a, b].astype(jnp.int32)),
    ],
    "b": [
        ("ii", jnp.less), ("ii", jnp.greater_equal), ("ii", jnp.not_equal),
        ("ii", lambda a, b: a // 64 == b // 64), ("ii", lambda a, b: jnp.abs(a - b) < 70),
        ("bb", jnp.logical_or), ("bb", jnp.logical_xor), ("bb", lambda a, b: a | ~b),
        ("tiii", lambda t, a, b, c: t.blocks[a][b // 64, c // 64]),
    ],
    "f": [
        ("ff", jnp.add), ("ff", jnp.add), ("ff", jnp.subtract), ("ff", jnp.logaddexp), ("bff", jnp.where),
        ("ff", lambda a, b: a * jax.nn.sigmoid(b)), ("ff", lambda a, b: a / (2 + jnp.cos(b))),
        ("f", jax.nn.gelu), ("f", lambda a: 3 * jnp.tanh(a / 3)), ("f", lambda a: jnp.clip(a, -1.5, 2)),
        ("f", jax.jit(lambda a: jnp.sqrt(1 + a**2))),
        ("fi", lambda a, i: a - jnp.log1p(_float(jnp.abs(i))).astype(a.dtype) / 4),
        ("ftii", lambda a, t, i, k: a + _at(t.weights, i, k)),
        ("ftii", lambda a, t, i, k: a * (1 + _at(t.gates, i, k).astype(a.dtype) / 4)),
    ],
}  # fmt: skip
_LEAVES = {"i": "ppjjjbh", "f": "s", "t": "t"}


def _drawn(rng, kind, depth):
    """A function of a dict with the keys "tsbhpj"."""
    if kind == "t" or (depth <= 0 and kind in _LEAVES):
        name = rng.choice(_LEAVES[kind])
        return lambda given: given[name]
    kinds, operation = rng.choice([form for form in _FORMS[kind] if depth > 0 or "b" not in form[0]])
    operands = [_drawn(rng, other, depth - rng.choice([1, 1, 2])) for other in kinds]
    return lambda given: operation(*(operand(given) for operand in operands))


def _random(seed):
    rng = random.Random(seed)
    score, mask = _drawn(rng, "f", 3), _drawn(rng, "b", 2)
    return (
        lambda t, s, b, h, p, j: (
            score(dict(zip("tsbhpj", (t, s, b, h, p, j), strict=True))) + _at(t.weights, (j - p) // 8 + 20, h)
        ),
        # Some keys are always seen, for docs/reference/accuracy.md has a limit on rows that see very few.
        lambda t, b, h, p, j: mask(dict(zip("tbhpj", (t, b, h, p, j), strict=True))) | (j < 9),
    )


NAMED = {
    "every-index": (
        lambda t, s, b, h, p, j: (
            s * jax.nn.sigmoid(_at(t.gates, b, j).astype(s.dtype)) + _at(t.weights, (j - p) % 41, h)
        ),
        lambda t, b, h, p, j: t.blocks[h, p // 16 % 9, j // 16 % 9] | ((j + b) % 3 == 0),
    ),
    # Where it is hidden, neither the value nor the slopes are finite.
    "undefined-where-hidden": (
        lambda t, s, b, h, p, j: (s + t.weights[0, h]) * jnp.log(_float(p - j + 9)).astype(s.dtype) / 4,
        lambda t, b, h, p, j: j < p + 8,
    ),
    "soft-mask": (
        lambda t, s, b, h, p, j: jnp.where(p % 7 == 0, -1e9, jnp.where((p + j) % 5 == 0, -jnp.inf, s)),
        None,
    ),
    # A gradient with too many reads for the kernels.
    "many-reads": (
        lambda t, s, b, h, p, j: s + (t.weights[p % 5 + jnp.arange(6), h] * t.weights[j % 41, h]).sum() / 4,
        None,
    ),
}


def functions(which):
    """Options, for a name or a seed."""
    pair = NAMED[which] if isinstance(which, str) else _random(which)
    return {role: function for role, function in zip(ROLES, pair, strict=True) if function}
