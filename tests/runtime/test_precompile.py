"""`python -m jax_fmha precompile` compiles the kernels that a program will ask for."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jax_fmha
from jax_fmha import _extension
from jax_fmha.__main__ import main
from jax_fmha._cli.program_kernels import kernels_of
from tests.support import plans
from tests.support.paths import ROOT


def typed(*shape, dtype=jnp.bfloat16, **options):
    return jax.ShapeDtypeStruct(shape, dtype, **options)


def lowered(function, *arguments, platform="cuda"):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def sources(kernels):
    return {kernel.source for kernel in kernels}


def found(function, *arguments, device=plans.H100):
    return sources(kernels_of(lowered(function, *arguments).encode(), device))


def both_passes(function):
    def run(*operands):
        output, pull_back = jax.vjp(function, *operands)
        return output, pull_back(output)

    return run


@pytest.mark.parametrize("gpu", ["sm_90", "sm_75"])
def test_both_passes_of_attention_with_options(gpu):
    operands = typed(2, 512, 8, 64), typed(2, 512, 2, 64), typed(2, 512, 2, 64), typed(8, 512, 512)
    options = {"softcap": 30.0, "mask_mod": lambda b, h, p, j: p % 4 > j % 3, "local_window_size": 100}
    want = jax_fmha.explain(*operands, device=gpu, **options)
    function = both_passes(functools.partial(jax_fmha.attention, **options))
    assert found(function, *operands, device=plans.DEVICES[gpu]) == sources(want.forward + want.backward)


def test_paged_attention_in_a_loop():
    query, pool = typed(2, 1, 8, 64), typed(256, 16, 2, 64)
    pages = {"page_table": typed(2, 128, dtype=jnp.int32), "lengths": typed(2, dtype=jnp.int32)}

    def decode(query, pool, pages):
        return jax.lax.fori_loop(0, 3, lambda _, x: jax_fmha.paged_attention(x, pool, pool, **pages), query)

    want = jax_fmha.explain(query, pool, pool, device="sm_90", **pages).forward
    assert len(want) == 2 and found(decode, query, pool, pages) == sources(want)


def test_both_products():
    weight = jax.eval_shape(lambda x: jax_fmha.quantize(x, "nf4"), typed(4096, 4096, dtype=jnp.float16))
    problem = plans.quantized(scale_dtype=weight.scales.dtype.name)
    want = sources(plans.quantized_kernels(problem, plans.H100))
    assert found(jax_fmha.quantized_matmul, typed(16, 4096, dtype=jnp.float16), weight) == want
    x, problem = typed(2, 4096, 4096, dtype=jnp.int8), plans.dense("int8", batches=2)
    assert found(jax_fmha.gemm, x, x) == {plans.dense_kernel(problem, plans.H100).source}


def test_every_shard_that_xla_may_choose_is_covered():
    def decode(batch, heads, **options):
        query, key = (typed(batch, rows, heads, 64, **options) for rows in (1, 512))
        return found(jax_fmha.attention, query, key, key)

    mesh = jax.sharding.AbstractMesh((64,), ("data",), (jax.sharding.AxisType.Auto,))
    whole, shard = decode(64, 32), decode(1, 32)
    assert shard - whole, "only the shard splits its keys"
    assert decode(64, 32, sharding=jax.NamedSharding(mesh, jax.P("data"))) >= whole | shard


def test_exported_program_needs_its_sizes():
    symbolic, x = typed(*jax.export.symbolic_shape("b, t, 8, 64")), typed(2, 256, 8, 64)
    exported = jax.export.export(
        jax.jit(jax_fmha.attention), platforms=["cuda"], disabled_checks=jax_fmha.DISABLED_EXPORT_CHECKS
    )(*[symbolic] * 3)
    assert found(exported.call, x, x, x) == found(jax_fmha.attention, x, x, x)
    with pytest.raises(ValueError, match="no symbolic size"):
        kernels_of(exported.mlir_module().encode(), plans.H100)


@pytest.fixture
def precompile(monkeypatch, tmp_path, capsys):
    """Its status and what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_FMHA_CACHE_DIR", "cache")
    x = typed(16, 16, dtype=jnp.float32)
    for platform in ("cuda", "cpu"):
        (tmp_path / f"{platform}.mlir").write_text(lowered(jax_fmha.gemm, x, x, platform=platform))
    (tmp_path / "other.mlir").write_text((tmp_path / "cuda.mlir").read_text().replace("split_axes", "other"))
    (tmp_path / "notes.txt").write_text("not a program")
    return lambda line: (main(["precompile", *line.split()]), "".join(capsys.readouterr()))


def test_command_fills_the_cache_once(precompile, monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_FMHA_REQUIRE_CACHED", "1")
    status, printed = precompile("--gpu H100 --attention 1,128,128,1,1,16 --causal")
    x = typed(1, 128, 1, 16)
    want = jax_fmha.explain(x, x, x, is_causal=True, device="sm_90")
    kernels = want.forward + want.backward
    assert status == 0 and f"[{len(kernels)}/{len(kernels)}] attention_backward" in printed
    reader = plans.compiler(tmp_path / "cache", required=True)
    assert all(reader.compile(kernel.source, kernel.architecture).cubin for kernel in kernels)
    status, printed = precompile("--gpu sm_90 --attention 1,128,128,1,1,16 --causal")
    assert status == 0 and printed.count("already cached") == len(kernels)


def test_number_of_multiprocessors_reaches_the_planner(precompile, monkeypatch):
    counts = []
    monkeypatch.setattr("jax_fmha._cli.precompile._compile", lambda kernels: counts.append(len(kernels)))
    for flag in ("", "--multiprocessors 1"):
        precompile(f"--gpu H100 --attention 4,1,512,8,8,64 {flag}")
    assert counts[0] == counts[1] + 1, "only the large GPU splits the keys and merges the parts"


def test_largest_cluster_reaches_the_planner(precompile, monkeypatch, tmp_path):
    weight = jax.eval_shape(lambda x: jax_fmha.quantize(x, "nf4"), typed(16384, 128))
    (tmp_path / "product").write_text(lowered(jax_fmha.quantized_matmul, typed(1, 16384), weight))
    kernels = []
    monkeypatch.setattr("jax_fmha._cli.precompile._compile", kernels.extend)
    for flag in ("", "--largest-cluster 4", "--largest-cluster 1"):
        precompile(f"product --gpu H100 {flag}")
    assert [kernel.blocks for kernel in kernels] == [16, 8, 2]  # For two tiles.


@pytest.mark.parametrize(
    ("line", "settings", "message"),
    [
        ("", {}, "give a program or --attention"),
        ("absent.mlir", {}, "No such file or directory: 'absent.mlir'"),
        ("notes.txt", {}, "notes.txt: expected StableHLO"),
        ("cpu.mlir", {}, "cpu.mlir calls no kernel of jax_fmha; lower it with"),
        ("other.mlir", {}, "other.mlir: its call of jax_fmha_dense_product lacks attributes"),
        ("cuda.mlir --dtype float16", {}, "--dtype and --causal go with --attention"),
        ("--attention 1,1,1,1,1,65537", {}, "head dims up to 65536"),
        ("cuda.mlir", {"JAX_FMHA_CACHE_DIR": "notes.txt/cache"}, "cannot write to"),
        ("cuda.mlir", {"JAX_FMHA_CACHE_MAX_BYTES": "100"}, "did not keep every kernel"),
    ],
)
def test_failure_is_named(line, settings, message, precompile, monkeypatch):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    status, printed = precompile(f"--gpu H100 {line}")
    assert status == 1 and message in printed


def every_operation(x, pool, weight):
    table, lengths = jnp.arange(64, dtype=jnp.int32).reshape(2, 32), jnp.array([500, 300])
    return (
        both_passes(functools.partial(jax_fmha.attention, is_causal=True))(x, x, x),
        jax_fmha.paged_attention(x[:, :1], pool, pool, table, lengths),
        both_passes(lambda x: jax_fmha.quantized_matmul(x, weight))(x[0, :16].reshape(16, 256)),
        jax_fmha.gemm(x[0, :, 0], x[1, :64, 0]),
    )


def every_operand():
    x, pool = jnp.ones((2, 256, 4, 64), jnp.bfloat16), jnp.ones((64, 16, 4, 64), jnp.bfloat16)
    return x, pool, jax_fmha.quantize(jnp.ones((256, 512), jnp.bfloat16), "nf4")


SERVE = """
import jax, tests.runtime.test_precompile as test
x, *others = test.every_operand()
(output, _), paged, (product, _), dense = jax.jit(test.every_operation)(x, *others)
print([round(float(y.astype("float32").mean())) for y in (output, paged, product, dense)], flush=True)
jax.block_until_ready(test.jax_fmha.attention(*[x.astype("float16")] * 3))
"""


@pytest.mark.gpu
def test_cache_precompiled_without_the_gpu_serves_a_run(tmp_path):
    (tmp_path / "program").write_text(lowered(every_operation, *jax.eval_shape(every_operand)))
    settings = os.environ | {"JAX_FMHA_CACHE_DIR": str(tmp_path / "cache"), "JAX_FMHA_REQUIRE_CACHED": "1"}
    count = _extension.describe_device(jax.devices()[0].local_hardware_id).multiprocessors
    command = f"-m jax_fmha precompile {tmp_path / 'program'} --gpu H100 --multiprocessors {count}"
    hidden = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    subprocess.run(
        [sys.executable, *command.split()], cwd=ROOT, env=settings | hidden, check=True, timeout=300
    )
    run = subprocess.run(
        [sys.executable, "-c", SERVE], cwd=ROOT, env=settings, capture_output=True, text=True, timeout=300
    )
    assert run.stdout == "[1, 1, 256, 64]\n", run.stderr
    assert "attention_forward_sm90: JAX_FMHA_REQUIRE_CACHED is on" in run.stderr, (
        "the last call was not listed"
    )
