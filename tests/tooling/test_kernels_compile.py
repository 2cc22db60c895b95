"""A covering set of the kernels that the planner can choose compiles cleanly. This needs no GPU."""

import itertools
import re
import shutil
import subprocess
import types

import jax
import numpy as np
import pytest

import jax_fmha
from jax_fmha._core import runtime
from tests.support import plans, ptxas
from tests.support.attention import functions

ONE_KEY_HEAD = {"batches": 1, "key_heads": 1}  # Its main loops are split.


def distinct(requests, kernels=plans.kernels):
    """The kernels of each (device, dtype, head dim, other fields), as test parameters."""
    found = {}
    for device, dtype, head_dim, fields in requests:
        for kernel in kernels(plans.problem(dtype, head_dim, **fields), plans.DEVICES[device]):
            name = f"{device}-{kernel.name.removeprefix('attention_')}-{dtype}-{head_dim}-{len(found)}"
            found.setdefault((device, kernel.source), pytest.param(kernel, id=name))
    return list(found.values())


def sm90_requests():
    for head_dim, fields in itertools.product((64, 128, 256), ({}, {"reproducible": True}, ONE_KEY_HEAD)):
        yield "sm_90", "bfloat16", head_dim, fields
    for head_dim in (8, 64, 72, 96, 128, 160):
        yield "sm_90", "float16", head_dim, {}
    for head_dim, fields in ((32, {}), (64, {}), (64, ONE_KEY_HEAD), (72, {}), (96, {}), (128, {})):
        yield "sm_90", "float32", head_dim, fields
    yield "sm_90", "bfloat16", 64, {"queries": 197, "keys": 197}
    yield "sm_90", "bfloat16", 128, {"queries": 1024, "keys": 1024}
    for head_dim, value_dim in ((192, 128), (256, 64), (24, 200), (512, 512), (576, 512)):
        yield "sm_90", "bfloat16", head_dim, {"value_dim": value_dim}


def warp_requests():
    """Each device with each of its atoms. Odd, wide and unequal head dims rotate through them."""
    dims = itertools.cycle([(64, 64), (128, 128), (33, 33), (256, 256), (20, 7), (300, 72), (96, 1000)])
    for device, facts in plans.DEVICES.items():
        atoms = [("float16", {}), ("bfloat16", ONE_KEY_HEAD)]
        if facts.compute_capability >= 80:
            atoms = [
                atoms[facts.compute_capability % 3 % 2],
                ("float32", {}),
                ("float32", {"full_precision": True}),
            ]
        for (dtype, fields), (head_dim, value_dim) in zip(atoms, dims, strict=False):
            yield device, dtype, head_dim, fields | {"value_dim": value_dim, "forced": "warp"}


def compile_log(kernel, cache, oldest=False):
    # Only CUDA 12 still has the targets before Turing.
    oldest |= int(re.search(r"\d+", kernel.architecture)[0]) < 75
    log = ptxas.log(kernel, cache, plans.oldest_nvrtc() if oldest else None)
    assert not re.search(r"warning(?!: Architectures prior)|Potential Performance Loss|\(C75\d\d\)", log), log
    return log


def local_bytes(log):
    return int(re.search(r"(\d+) bytes stack frame", log)[1])


@pytest.mark.parametrize("kernel", distinct(sm90_requests()))
@pytest.mark.slow_except("bfloat16-128")
def test_sm90_has_no_spill_and_no_serialised_wgmma(kernel, tmp_path):
    assert local_bytes(compile_log(kernel, tmp_path)) == 0


@pytest.mark.parametrize("kernel", distinct(("sm_90", "bfloat16", dim, {}) for dim in (64, 128, 256)))
@pytest.mark.slow_except("bfloat16-64")
def test_sm90_with_the_oldest_compiler(kernel, tmp_path):
    assert local_bytes(compile_log(kernel, tmp_path, oldest=True)) == 0


@pytest.mark.parametrize("kernel", distinct(warp_requests()))
@pytest.mark.exhaustive_for("sm_52", "sm_60", "sm_89", "sm_100")
@pytest.mark.slow_except("sm_75 and float16")
def test_warp_family_keeps_its_tiles_in_registers(kernel, tmp_path):
    # ptxas fills all 255 registers with early loads, and may then park a few scalars. A tile is far more.
    assert local_bytes(compile_log(kernel, tmp_path)) <= 64


def option_requests():
    yield "sm_90", "bfloat16", 128, {"extras": plans.extras(segments=True)}
    yield "sm_90", "bfloat16", 128, {"extras": plans.extras(traced_window=True), "key_heads": 4}
    yield "sm_90", "bfloat16", 64, {"extras": plans.extras(bias=(1, 16, 4096, 4096), bias_gradient=True)}
    yield "sm_90", "bfloat16", 128, {"extras": plans.extras(max_score=True)}
    pair = plans.extras(bias=(1, 16, 4096, 4096), bias_gradient=True, key_bias=True)
    yield "sm_90", "bfloat16", 32, {"extras": pair}
    yield "sm_90", "float32", 64, {"extras": plans.extras(bounds=True)}
    yield "sm_90", "float16", 256, {"extras": plans.extras(softcap=True, dropout=True)}
    yield (
        "sm_90",
        "bfloat16",
        128,
        {"extras": plans.extras(bounds=True), "shares_keys": True},
    )
    yield "sm_86", "bfloat16", 128, {"extras": plans.extras(mask=(4, 1, 4096, 4096), bounds=True)}


@pytest.mark.parametrize("kernel", distinct(option_requests()))
@pytest.mark.slow_except("sm_90 and bfloat16-64")
def test_options_spill_no_tile_and_serialise_no_wgmma(kernel, tmp_path):
    assert local_bytes(compile_log(kernel, tmp_path)) <= 64


@pytest.mark.parametrize(
    "kernel",
    distinct((device, "float16", 128, {"extras": plans.every_option()}) for device in ("sm_90", "sm_75")),
)
@pytest.mark.slow_except("sm_90")
def test_every_option_at_once_compiles_with_no_serialised_wgmma(kernel, tmp_path):
    assert f"'{kernel.name}'" in compile_log(kernel, tmp_path)


@pytest.mark.parametrize(
    ("device", "dtype", "head_dim"),
    [("sm_90", "bfloat16", 128), ("sm_86", "float32", 300), ("sm_75", "float16", 64)],
)
@pytest.mark.slow_except("sm_90")
def test_shift_pass_spills_no_tile_and_serialises_no_wgmma(device, dtype, head_dim, tmp_path):
    x, slopes = jax.ShapeDtypeStruct((2, 4096, 16, head_dim), dtype), jax.numpy.ones(16)
    explanation = jax_fmha.explain(x, x, x, score_mod=lambda s, b, h, p, j: s + slopes[h] * j, device=device)
    (kernel,) = (kernel for kernel in explanation.backward if kernel.name.endswith("_shift"))
    assert local_bytes(compile_log(kernel, tmp_path)) <= 64


def tangent_requests():
    for head_dim in (32, 64, 96, 128):
        yield "sm_90", "bfloat16", head_dim, {}
    yield "sm_90", "float16", 192, {"value_dim": 128}
    yield "sm_90", "bfloat16", 256, {}
    yield "sm_90", "float16", 64, {"extras": plans.extras(bias=(1, 16, 4096, 4096), bounds=True)}
    yield "sm_90", "bfloat16", 128, {"extras": plans.extras(segments=True), "shares_keys": True}
    yield from warp_requests()


@pytest.mark.parametrize("kernel", distinct(tangent_requests(), plans.tangent_kernels))
@pytest.mark.exhaustive_for(*(name for name in plans.DEVICES if name != "sm_90"), "tangent_warp")
@pytest.mark.slow
def test_tangent_spills_no_tile_and_serialises_no_wgmma(kernel, tmp_path):
    assert local_bytes(compile_log(kernel, tmp_path)) <= 64


def decoding_requests():
    sizes = {"batches": 2, "query_heads": 32, "key_heads": 8}
    for device, dtype, queries, page_size in [
        ("sm_90", "bfloat16", 1, 16),
        ("sm_90", "float16", 32, 0),
        ("sm_90", "bfloat16", 2048, 48),
        ("sm_86", "float32", 8, 0),
        ("sm_75", "float16", 4, 16),
        ("sm_70", "float16", 1, 0),
        ("sm_61", "bfloat16", 1, 32),
    ]:
        extras = plans.extras(bounds=True, page_size=page_size, sinks=queries == 1, alibi=queries == 1)
        yield device, dtype, 128, sizes | {"queries": queries, "extras": extras}


@pytest.mark.parametrize("kernel", distinct(decoding_requests(), plans.forward_kernels))
@pytest.mark.slow_except("sm_90 and bfloat16")
def test_decoding_keeps_its_tiles_in_registers(kernel, tmp_path):
    assert local_bytes(compile_log(kernel, tmp_path)) <= 64


def serving_kernels():
    """Of flat batches, 8-bit pools and latent ones. A Hopper's main cases may not spill at all."""
    found = {}
    for name, device, tokens, heads, head_dim, stored, page_size, spill in [
        ("mixed", "sm_90", 2048, (32, 8), 128, "bfloat16", 16, 0),
        ("latent", "sm_90", 64, (128, 1), 576, "bfloat16", 64, 0),
        ("mixed", "sm_90", 2048, (28, 4), 128, "float8_e4m3fn", 1, 64),
        ("mixed", "sm_90", 2048, (8, 4), 256, "bfloat16", 16, 64),
        ("latent", "sm_90", 64, (16, 1), 576, "float8_e4m3fn", 1, 64),
        ("decodes", "sm_90", 64, (32, 8), 128, "float8_e4m3fn", 16, 64),
        ("mixed", "sm_86", 2048, (32, 8), 128, "int8", 3, 64),
        ("decodes", "sm_61", 64, (32, 8), 64, "float8_e4m3fn", 16, 64),
    ]:
        query = jax.ShapeDtypeStruct((tokens, heads[0], head_dim), "bfloat16")
        pool = jax.ShapeDtypeStruct((9999, page_size, heads[1], head_dim), stored)
        ints = {"page_table": (64, 4096 // page_size), "lengths": (64,), "query_starts": (65,)}
        options = {name: jax.ShapeDtypeStruct(shape, "int32") for name, shape in ints.items()}
        options |= {"value_dim": 512} if name == "latent" else {"value": pool}
        for kernel in jax_fmha.explain(query, pool, **options, device=device).forward:
            label = f"{device}-{name}-{kernel.name.removeprefix('attention_')}-{stored}-{head_dim}"
            found.setdefault(kernel.source, pytest.param(kernel, spill, id=label))
    return list(found.values())


@pytest.mark.parametrize(("kernel", "spill"), serving_kernels())
@pytest.mark.slow_except("sm_90 and bfloat16-128", "bfloat16-576")
def test_serving_spills_no_tile_and_serialises_no_wgmma(kernel, spill, tmp_path):
    assert local_bytes(compile_log(kernel, tmp_path)) <= spill


def short_requests():
    shared_bias = plans.extras(bias=(1, 16, 49, 49), bias_gradient=True)
    for device, dtype, length, head_dim, fields in [
        ("sm_90", "bfloat16", 49, 32, {"extras": shared_bias}),
        ("sm_90", "float16", 16, 64, {}),
        ("sm_90", "bfloat16", 64, 128, {"key_heads": 4}),
        ("sm_80", "bfloat16", 128, 64, {"extras": plans.extras(softcap=True, dropout=True)}),
        ("sm_86", "float32", 32, 64, {}),
        ("sm_75", "float16", 64, 64, {}),
        ("sm_70", "float16", 49, 32, {"extras": shared_bias}),
        ("sm_61", "bfloat16", 8, 64, {"key_heads": 4}),
    ]:
        yield device, dtype, head_dim, fields | {"queries": length, "keys": length}


@pytest.mark.parametrize("kernel", distinct(short_requests()))
@pytest.mark.exhaustive_for("sm_80", "sm_86", "sm_75", "sm_70", "sm_61")
@pytest.mark.slow_except("sm_90 and bfloat16-32")
def test_short_problem_keeps_its_tiles_in_registers(kernel, tmp_path):
    assert local_bytes(compile_log(kernel, tmp_path)) <= 64


@pytest.mark.parametrize(
    ("device", "which", "queries"),
    [("sm_90", "every-index", 4096), ("sm_90", 3, 4096), ("sm_86", 1, 4096), ("sm_70", 2, 4)],
)
@pytest.mark.slow
def test_users_functions_compile_with_no_serialised_wgmma(device, which, queries, tmp_path):
    query, key = (jax.ShapeDtypeStruct((2, rows, 16, 128), "float16") for rows in (queries, 4096))
    options = functions.functions(which) | functions.tables(np.random.default_rng(0), (2,), 16, 4096)
    explanation = jax_fmha.explain(query, key, key, **functions.closed(options), device=device)
    kernels = {kernel.source: kernel for kernel in explanation.forward + explanation.backward}
    logs = [compile_log(kernel, tmp_path) for source, kernel in kernels.items() if "Mod {" in source]
    assert len(logs) >= 4 and all("registers" in log for log in logs)


INTEGERS = {"codec": "integer", "scale_dtype": "float32"}
PRODUCTS = [
    {},
    {"bits": 8, "m": 32, "n": 28672, "dtype": "bfloat16", "batches": 2, "shares_weight": True},
    {"bits": 8, "m": 256, "n": 14336, "block_size": 0} | INTEGERS,
    {"m": 128, "n": 14336, "transposed": True, "codec": "offsets", "scale_dtype": "float32"},
    {"m": 64, "n": 28672, "block_size": 48, "skew": 5, "dtype": "bfloat16"},
    {"m": 1024, "n": 14336, "codec": "fp8", "block_size": 128, "scale_dtype": "float32"},
    {"m": 512, "k": 14336, "transposed": True, "codec": "nvfp4", "block_size": 16},
    {"m": 512, "k": 2048, "n": 768, "groups": 128, "codec": "zero_points", "block_size": 128},
    {"m": 16384, "k": 2048, "n": 769, "groups": 32, "codec": "mxfp4", "block_size": 32, "dtype": "bfloat16"},
    {"m": 64, "n": 28672, "codec": "offsets", "block_size": 32, "dtype": "bfloat16", "has_order": True},
    {"m": 4096, "bits": 8, "dtype": "bfloat16", "eight_bit": True} | INTEGERS,
    {"m": 4096, "codec": "fp8", "block_size": 128, "scale_dtype": "float32", "eight_bit": True},
    {"m": 8192, "groups": 8, "codec": "mxfp4", "block_size": 32, "eight_bit": True},
]


def product_kernels():
    """All of them for Hopper, and for each other device one in rotation."""
    others = [name for name in plans.DEVICES if name != "sm_90"]
    for device, fields in [
        *(("sm_90", fields) for fields in PRODUCTS),
        *zip(others, itertools.cycle(PRODUCTS)),
    ]:
        for kernel in plans.quantized_kernels(plans.quantized(**fields), plans.DEVICES[device]):
            yield pytest.param(kernel, id=f"{device}-{kernel.name}-{PRODUCTS.index(fields)}")


@pytest.mark.parametrize("kernel", list(product_kernels()))
@pytest.mark.slow_except("sm_90", "sm_80")
def test_product_keeps_its_tiles_in_registers(kernel, tmp_path):
    is_sm90 = kernel.name.endswith("sm90")
    for oldest in {False, is_sm90}:
        assert local_bytes(compile_log(kernel, tmp_path, oldest)) <= (0 if is_sm90 else 64)


@pytest.mark.slow
def test_a_long_function_is_not_written_out_for_each_cell(tmp_path):
    """Written out, a few sines take the compiler many minutes."""

    def machine_code(score_mod):
        x = jax.ShapeDtypeStruct((1, 256, 1, 16), "float16")
        kernel = jax_fmha.explain(x, x, x, score_mod=score_mod, device="sm_90").forward[0]
        return len(plans.compiler(tmp_path).compile(kernel.source, kernel.architecture).cubin)

    assert machine_code(lambda s, b, h, p, j: jax.numpy.sin(s)) < 2 * machine_code(
        lambda s, b, h, p, j: s + j
    )


def dense_kernels():
    """Every layout of each dtype for Hopper, and for the other devices one in rotation."""
    layouts = list(itertools.product((False, True), repeat=2))
    rotating = itertools.cycle(layouts)
    for device in ("sm_90", "sm_50", "sm_61", "sm_70", "sm_75", "sm_80", "sm_120"):
        for name in ("bfloat16", "float16", "float32", "float32-highest", "int8", "float64"):
            for layout in layouts if device == "sm_90" else [next(rotating)]:
                problem = plans.dense(name.split("-")[0], layout, full_precision="highest" in name)
                kernel = plans.dense_kernel(problem, plans.DEVICES[device])
                yield pytest.param(kernel, id=f"{device}-{name}-{layout[0]:d}{layout[1]:d}")
        next(rotating)


@pytest.mark.parametrize("kernel", list(dense_kernels()))
@pytest.mark.slow_except("sm_90 and 01")
def test_dense_product_keeps_its_tiles_in_registers(kernel, tmp_path):
    # The older compiler holds more addresses in registers.
    for oldest in {int(re.search(r"\d+", kernel.architecture)[0]) < 75, True}:
        log = compile_log(kernel, tmp_path, oldest)
        assert local_bytes(log) <= (0 if kernel.name.endswith("sm90") else 64)


def misaligned_kernels():
    requests = [(device, "float16", 64, {"extras": plans.every_option()}) for device in ("sm_90", "sm_80")]
    kernels = [
        *(param.values[0] for param in distinct(requests)),
        *(plans.quantized_kernels(plans.quantized(forced=x), plans.H100)[0] for x in ("sm90", "warp")),
        *(plans.dense_kernel(plans.dense(x), plans.DEVICES["sm_61"]) for x in ("int8", "float64")),
    ]
    for kernel in kernels:
        source = "#define FMHA_MISALIGNED_OPERANDS\n" + kernel.source
        misaligned = types.SimpleNamespace(source=source, architecture=kernel.architecture)
        yield pytest.param(misaligned, id=f"{kernel.architecture}-{kernel.name}")


@pytest.mark.parametrize("kernel", list(misaligned_kernels()))
@pytest.mark.slow
def test_kernel_for_misaligned_operands_compiles_with_no_serialised_wgmma(kernel, tmp_path):
    assert "registers" in compile_log(kernel, tmp_path, oldest=True)


def test_target_that_the_compiler_lacks_is_named(tmp_path):
    with pytest.raises(
        RuntimeError, match="cannot compile for sm_35; GPUs before sm_75 need the cuda12 extra"
    ):
        plans.compiler(tmp_path).compile("", "sm_35")
    with pytest.raises(RuntimeError, match="cannot compile for sm_990; install a newer NVRTC"):
        plans.compiler(tmp_path).compile("", "sm_990")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize(
    "kernel",
    [
        *distinct(("sm_90", "bfloat16", 128, {"forced": name}) for name in ("sm90", "warp")),
        *(plans.quantized_kernels(plans.quantized(forced=name), plans.H100)[0] for name in ("sm90", "warp")),
    ],
)
@pytest.mark.slow
def test_headers_are_valid_for_nvcc_too(kernel, tmp_path):
    (tmp_path / "kernel.cu").write_text(kernel.source)
    target = f"-gencode=arch={kernel.architecture.replace('sm', 'compute')},code={kernel.architecture}"
    command = ["nvcc", "-std=c++20", "-cubin", target, f"-I{runtime.KERNEL_SOURCES}", "kernel.cu"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
