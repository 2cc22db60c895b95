"""The accuracy rule."""

import jax.numpy as jnp
import numpy as np

from tests.support.attention.dense import dense_attention, unbroadcast, with_biases_apart

# The largest of fewer errors than this says little of their size: of two that are alike, one is more than
# twice the other 3 times in 10.
FEW = 256


def _largest_error_of_few_sums(exact_terms, plain_terms, shape):
    """What the plain formula's largest error would be among many such sums: three standard deviations."""
    errors = np.nan_to_num(np.abs(plain_terms - exact_terms))
    return np.minimum(3 * np.sqrt(unbroadcast(errors**2, shape)), unbroadcast(errors, shape)).max(initial=0)


def _largest_errors_of_tables(exact_terms, plain_terms):
    """The same for the gradients of tables, whose deviations are sampled with random signs."""
    (exact, pull_back), (plain, _), rng = exact_terms, plain_terms, np.random.default_rng(0)
    sums = [pull_back((plain - exact) * rng.choice([-1, 1], exact.shape)) for _ in range(8)]
    return {name: 3 * np.sqrt(np.mean([x[name] ** 2 for x in sums], 0)).max() for name in sums[0]}


def violations(case, inputs, results, **options):
    """How each result breaks the rule: its largest error may be twice the plain formula's, plus a floor.
    `options` are keywords of `attention`, in place of the case's own."""
    options = case.options() | options | {"return_max_score": case.max_score}
    scale = options.get("scale", case.head_dim**-0.5)
    tf32 = case.dtype == "float32" and case.precision != "highest"
    with np.errstate(all="ignore"):
        (exact, exact_terms), (plain, plain_terms) = (
            dense_attention(*inputs, **options, dtype=dtype, tf32=narrow, with_terms=True)
            for dtype, narrow in ((np.float64, False), (jnp.dtype(case.dtype), tf32))
        )

    of_tables = {}
    if "tables" in exact_terms:
        of_tables = _largest_errors_of_tables(exact_terms.pop("tables"), plain_terms["tables"])

    def largest(x):
        return np.abs(x[np.isfinite(x)]).max(initial=0)

    # Where a result cancels to nothing, what is left is float32's rounding of the terms that cancelled.
    # For a row with one heavy key, those are its weight's gradient times that key, or times the query.
    # An option's gradient is a sum over all the cells that it is broadcast to.
    query, key, value, d_output = (x.astype(np.float32) for x in inputs[:4])
    d_score = largest(np.linalg.norm(value, axis=-1)) * largest(np.linalg.norm(d_output, axis=-1))
    terms = {
        "d_query": abs(scale) * d_score * largest(key),
        "d_key": abs(scale) * d_score * largest(query),
        **{name: d_score for name in exact if name.startswith("d_bias")},
    }
    for name, (summands, shape) in exact_terms.items():
        terms[name] = max(terms.get(name, 0), largest(unbroadcast(np.abs(summands), shape)) / 2)
    typical = max(largest(exact[name]) for name in ("output", "d_query", "d_key", "d_value"))
    dtypes = {"residual": "float32", "max_score": "float32"} | {
        f"d_{name}": x.dtype for name, x in with_biases_apart(options).items() if f"d_{name}" in exact
    }
    found = {}
    for name, got in results.items():
        want, finite = exact[name], np.isfinite(exact[name])
        expected_dtype = jnp.dtype(dtypes.get(name, case.dtype))
        if (got.shape, got.dtype) != (want.shape, expected_dtype):
            found[name] = f"is {got.dtype}{got.shape}"
            continue
        # One rounding of the largest value. TF32 has as many digits as float16.
        narrowed = tf32 and name != "residual" and got.dtype == np.float32
        rounding = float(jnp.finfo("float16" if narrowed else got.dtype).eps) / 2 * largest(want)
        got = got.astype(np.float64)
        if not np.isfinite(got[finite]).all() or not np.array_equal(
            got[~finite], want[~finite], equal_nan=True
        ):
            found[name] = "has NaN or inf in other places"
            continue
        error = largest(got[finite] - want[finite])
        cancellation = np.finfo(np.float32).eps * max(32 * typical, 2 * terms.get(name, 0))
        plain_error = largest(plain[name][finite] - want[finite])
        if name in exact_terms and want.size < FEW:
            (summands, shape), (plain_summands, _) = exact_terms[name], plain_terms[name]
            plain_error = max(plain_error, _largest_error_of_few_sums(summands, plain_summands, shape))
        if name in of_tables and np.count_nonzero(want) < FEW:
            plain_error = max(plain_error, of_tables[name])
        allowed = 2 * plain_error + rounding + cancellation
        if error > allowed:
            found[name] = f"error {error:.3g}, allowed {allowed:.3g}"
    return found


def check(case, backend, alter=lambda inputs: None, **options):
    """The rule's violations by a back end on a case; empty if it passes. `alter` may change the inputs."""
    case, backend = backend.fit(case)
    inputs = case.inputs()
    alter(inputs)
    return violations(case, inputs, backend.run(case, inputs, **options), **options)
