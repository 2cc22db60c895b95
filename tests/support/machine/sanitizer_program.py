"""Runs both passes of several problems on one forced family or atom, for compute-sanitizer to watch."""

import faulthandler
import functools
import sys

import jax
import numpy as np

import jax_fmha
from tests.support import products
from tests.support.attention import functions, paging
from tests.support.attention.calls import as_called
from tests.support.attention.case import Case
from tests.support.attention.mixes import FP8, INT8, Mix
from tests.support.backends import adapted
from tests.support.products import Product

# One pass and several, tails, splits, odd dims and slices.
ALIGNED = [
    Case(300, 270, 64, is_causal=True, heads=(8, 1), batch=(1,)),
    Case(270, 300, 128, batch=(1,)),
    Case(113, 203, 72, value_dim=200, is_causal=True, batch=(1,)),
    Case(260, 260, 256, batch=(1,)),
]
# Two chunks of a wide head's keys, a bias with a pass of its own, ranked tiles, and sums in order.
SM90 = [
    Case(130, 1100, 264, value_dim=64, is_causal=True, offset=970),
    Case(130, 136, bias="nts", heads=(34, 2), batch=(4,)),  # More tiles than multiprocessors.
    Case(400, 400, segments="packed", batch=(1,)),
    Case(400, 400, is_causal=True, reproducible=True, batch=(1,)),
    # TF32, with the stationary tiles in registers and not.
    Case(270, 300, 64, "float32", is_causal=True, lengths="qk"),
    Case(200, 170, 128, "float32", batch=(1,)),
]
ODD = [Case(113, 203, 21, value_dim=6, batch=(1,)), Case(70, 130, 300, is_causal=True, batch=(1,))]
# Wide and narrow loads of the bias, and every other array that a kernel may read.
OPTIONS = [
    Case(200, 136, heads=(4, 2), bias="nts", mask="bts", lengths="qk", offset="each", sinks=True, alibi=True),
    Case(150, 277, 128, bias="bts", bias_dtype="float32", segments="shuffled", softcap=5.0, dropout=0.2),
    Case(150, 140, mods="every-index", traced_scale=True),
    Case(150, 136, 32, bias="bs", more_biases=(("nts", "bfloat16"), ("s", "float32")), max_score=True),
]
# Strides, with and without ragged tensor maps, and a traced window.
STORED = [
    Case(270, 270, heads=(4, 2), qkv=True, layout="BNTH", lengths="qk", window=(70, 9), traced_window="lr"),
    Case(300, 300, is_causal=True, qkv=True),
    Case(113, 203, 72, value_dim=200, is_causal=True, layout="BNTH"),
]
# The short pass, with a shared bias and with GQA. Then packed heads and split keys, together and in pages.
SHORT = [
    Case(49, 49, 32, batch=(5,), bias="nts"),
    Case(9, 20, 40, heads=(4, 2), lengths="qk", mask="bts", sinks=True),
    Case(
        3,
        480,
        72,
        heads=(6, 2),
        is_causal=True,
        lengths="k",
        offset="each",
        mask="bnts",
        sinks=True,
        max_score=True,
    ),
]
# Listed tiles with splits, NaN in unused slots and wild page numbers. Pages by TMA and by cp.async, 8-bit
# pools with one stage and with several in flight, and latent ones.
STEP = (1, 700), (0, 20), (70, 90), (0, 0), (2, 1500)
MIXES = [
    Mix(STEP, 16, (6, 2), 64, spare_rows=(2, 5), window=600, sinks=True, softcap=2.5, mask=True),
    Mix(STEP, 3, (4, 1), 72, stored=(FP8, INT8), scales="heads", reproducible=True),
    Mix(((1, 700), (1, 9)), 1, (8, 2), 128, form="padded", stored=(FP8, FP8), scales="scalar"),
    Mix(((2, 600), (1, 9)), 8, (16, 1), 192, value_dim=128, latent=True),
]
# Split-K, tails on every side, and an input order.
PRODUCTS = [
    Product(3, 2100, 150, "nf4", bias="float16"),
    Product(150, 300, 37, "flat8"),
    Product(130, 200, 136, "fp8", 128),
    Product(5, 264, 40, "int4+zeros+order", 32),
]


def program(forced):
    """One function for all the problems, and its inputs."""
    chosen = {"sm90": ALIGNED + SM90, "warp": ALIGNED + ODD}.get(forced, ALIGNED[:1] + ODD)
    cases = [adapted(case, forced) for case in chosen + OPTIONS + STORED + SHORT]
    moved = [adapted(case, forced) for case in (*chosen[:3], OPTIONS[0], OPTIONS[3], STORED[0])]  # By jvp.

    def both_passes(case, inputs, options):
        def attend(query, key, value, moving):
            fixed = {"return_residual": True, "return_max_score": case.max_score}
            output, _, *max_score = as_called(case)(
                query,
                key,
                value,
                **functions.closed(options | moving),
                **fixed,
                implementation=f"cuda:{forced}",
            )
            return output, [x.clip(0) for x in max_score]  # An example may see no key.

        moving = {
            name: options[name]
            for name in ("bias", "scale", "table_weights", "table_gates")
            if name in options
        }
        output, pull_back, max_score = jax.vjp(attend, *inputs[:3], moving, has_aux=True)
        primals = *inputs[:3], {name: x for name, x in moving.items() if not name.startswith("table_")}
        tangent = jax.jvp(lambda *xs: attend(*xs)[0], primals, primals)[1] if case in moved else ()
        return output, max_score, tangent, *pull_back(inputs[3])

    def product(x, weight, bias, d_y):
        multiply = functools.partial(jax_fmha.quantized_matmul, implementation=f"cuda:{forced}")
        y, pull_back = jax.vjp(lambda x: multiply(x, weight, bias), x)
        stack = jax.tree.map(lambda array: jax.numpy.stack([array] * 3), weight)
        sizes = jax.numpy.array([1, 0, len(x) // 2])
        ragged = jax_fmha.quantized_ragged_dot(x, stack, sizes, implementation=f"cuda:{forced}")
        rounded = multiply(x, weight, bias, precision="8bit") if forced == "sm90" else None
        return y, pull_back(d_y), ragged, rounded

    def dense(a):
        """Tails on every side, with K-major and MN-major operands."""
        implementation = f"cuda:{forced}"
        return [
            jax_fmha.gemm(a, a, **{flip: True}, implementation=implementation)
            for flip in ("transpose_a", "transpose_b")
        ]

    def everything(inputs, operands, pages, matrices):
        paged = [
            jax_fmha.paged_attention(*given, **functions.closed(chosen), implementation=f"cuda:{forced}")
            for given, chosen in zip(pages, paged_options, strict=True)
        ]
        in_int8 = [
            as_called(case)(
                *own[:3], **functions.closed(its_options), precision="8bit", implementation="cuda:sm90"
            )
            for case, own, its_options in zip(cases, inputs, options, strict=True)
            if forced == "sm90" and case in (SM90[1], OPTIONS[0])  # A derivative would stay in 16 bits.
        ]
        return (
            in_int8,
            list(map(both_passes, cases, inputs, options)),
            [product(*each) for each in operands],
            paged,
            list(map(dense, matrices)),
        )

    with jax.default_device("cpu"):
        options = [case.options() for case in cases]
        operands = [case.operands() for case in PRODUCTS if forced in ("sm90", *products.FORCED)]
    mixes = [adapted(mix, forced).call()[1:] for mix in (MIXES if forced in ("sm90", "warp") else MIXES[:2])]
    pages, paged_options = zip(paging.paged(cases[-1], cases[-1].inputs(), 48), *mixes, strict=True)
    usual = ["float16", "float8_e4m3fn", "int8"]
    dtypes = {"tf32": ["float32"], "sm90": [*usual, "float32"], "volta": usual[:2]}.get(forced, usual)
    matrices = [np.ones((144, 208) if forced == "sm90" else (131, 203), dtype) for dtype in dtypes]
    inputs = [case.inputs()[:4] for case in cases]
    for _, key, *_ in inputs:  # This flags a head, for the shift pass.
        key[..., 0, :] += key.dtype.type(8)
    return jax.jit(everything), (inputs, operands, pages, matrices)


if __name__ == "__main__":
    faulthandler.dump_traceback_later(140)  # Shows where a run hangs.
    function, inputs = program(sys.argv[1])
    on_device = jax.block_until_ready(jax.device_put(inputs, jax.devices()[0]))
    results = jax.block_until_ready(function(*on_device))
    assert all(np.isfinite(np.asarray(x, np.float32)).all() for x in jax.tree.leaves(results))
