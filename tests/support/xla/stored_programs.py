"""The exported programs in tests/data/exported. As a script, it writes those that are missing."""

import functools

import jax
import numpy as np

import jax_fmha
from tests.support.paths import ROOT

FOLDERS = ROOT / "tests/data/exported"
FOLDER = FOLDERS / "version_2"  # Of the calls that today's code makes.


def _attention(query, key, value, bias, table, slopes, sinks, d_output, d_residual, fixed, implementation):
    def attend(query, key, value, bias, table):
        return jax_fmha.attention(
            query,
            key,
            value,
            bias,
            **fixed,
            is_causal=True,
            local_window_size=(60, 0),
            softcap=8.0,
            alibi_slopes=slopes,
            sinks=sinks,
            dropout_rate=0.25,
            score_mod=lambda score, b, h, p, j: 0.5 * score + table[h, j],
            mask_mod=lambda b, h, p, j: j != p - 3,
            return_residual=True,
            implementation=implementation,
        )

    results, pull_back = jax.vjp(attend, query, key, value, bias, table)
    return results, pull_back((d_output, d_residual))


def _scaled_attention(query, key, value, d_output, scale, lengths, implementation):
    def attend(*operands):
        return jax_fmha.attention(
            *operands, scale=scale, key_value_seq_lengths=lengths, implementation=implementation
        )

    output, pull_back = jax.vjp(attend, query, key, value)
    return output, pull_back(d_output), jax.jvp(attend, (query, key, value), (d_output, value, key))[1]


def _products(x, weight, bias, d_y, a, b, c, scales, implementation):
    y, pull_back = jax.vjp(
        lambda x: jax_fmha.quantized_matmul(x, weight, bias, implementation=implementation), x
    )
    return (
        y,
        pull_back(d_y),
        jax_fmha.gemm(a, b, c, alpha=scales, beta=2, transpose_b=True, implementation=implementation),
    )


def arguments(name):
    rng = np.random.default_rng(0)

    def normal(*shape, dtype=np.float16):
        return rng.standard_normal(shape).astype(dtype)

    def uniform(*shape):
        return rng.uniform(0.01, 0.1, shape).astype(np.float32)

    if name == "products":
        weight = jax_fmha.quantize(normal(64, 32), "nf4", block_size=32)
        a, b = (rng.integers(-9, 9, (rows, 32), np.int8) for rows in (24, 40))
        quantized = normal(8, 64), weight, normal(32), normal(8, 32)
        return *quantized, a, b, normal(24, 40, dtype=np.float32), (uniform(24), uniform(40))
    if name == "scaled_attention":
        return (
            normal(2, 80, 4, 16),
            normal(2, 96, 2, 16) + 3,
            normal(2, 96, 2, 16),
            normal(2, 80, 4, 16),
            np.float32(0.2),
            np.int32([96, 50]),
        )
    fixed = {
        "mask": rng.random((80, 96)) < 0.9,
        "segment_ids": tuple(np.arange(rows, dtype=np.int32) // 50 for rows in (80, 96)),
        "query_seq_lengths": np.int32([80, 70]),
        "key_value_seq_lengths": np.int32([96, 90]),
        "query_offset": np.int32([16, 5]),
        "dropout_rng": np.uint32([1, 2]),
    }
    operands = normal(2, 80, 4, 16), normal(2, 96, 2, 16), normal(2, 96, 2, 32), normal(4, 80, 96)
    cotangents = normal(2, 80, 4, 32), normal(2, 80, 4, dtype=np.float32)
    return *operands, uniform(4, 96), uniform(4), normal(4, dtype=np.float32), *cotangents, fixed


FUNCTIONS = {"attention": _attention, "scaled_attention": _scaled_attention, "products": _products}


def jitted(name, implementation=None):
    return jax.jit(functools.partial(FUNCTIONS[name], implementation=implementation))


def exported_today(name):
    export = jax.export.export(
        jitted(name), platforms=["cuda"], disabled_checks=jax_fmha.DISABLED_EXPORT_CHECKS
    )
    return export(*arguments(name))


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Or a program holds the paths of its sources.
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in FUNCTIONS:
        if not (path := FOLDER / f"{name}.bin").exists():
            path.write_bytes(exported_today(name).serialize())
