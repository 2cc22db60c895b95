"""Which kernels a problem gets on each GPU, and that they fit it. This needs no GPU."""

import itertools
import random
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from jax_fmha import _extension
from jax_fmha._core.backends import Implementation
from tests.support import plans


def explain(device, dtype="bfloat16", head_dim=64, value_dim=None, length=512, **options):
    query, key, value = (
        jax.ShapeDtypeStruct((2, length, 4, dim), dtype)
        for dim in (head_dim, head_dim, value_dim or head_dim)
    )
    return jax_fmha.explain(query, key, value, device=device, **options)


@pytest.mark.parametrize(
    ("devices", "float16", "bfloat16", "float32"),
    [
        (("sm_50", "sm_52", "sm_60", "sm_61"), "fma", "fma", "fma"),
        (("sm_70",), "volta", "fma", "fma"),
        (("sm_75",), "turing", "fma", "fma"),
        (("sm_80", "sm_86", "sm_89", "sm_100", "sm_120"), "ampere", "ampere", "tf32"),
        (("sm_90",), "wgmma", "wgmma", "wgmma"),
    ],
)
def test_each_gpu_gets_its_fastest_atom(devices, float16, bfloat16, float32):
    for device in devices:
        found = [explain(device, dtype).atom for dtype in ("float16", "bfloat16", "float32")]
        assert found == [float16, bfloat16, float32]
        assert explain(device, "float32", precision="highest").atom == "fma"


@pytest.mark.parametrize(
    ("precision", "atom"),
    [
        ("default", "tf32"), ("high", "tf32"), ("tensorfloat32", "tf32"), ("TF32_TF32_F32", "tf32"),
        ("BF16_BF16_F32", "tf32"),
        ("highest", "fma"), ("float32", "fma"), ("F32_F32_F32", "fma"), ("TF32_TF32_F32_X3", "fma"),
    ],
)  # fmt: skip
def test_precision_is_read_as_jnp_dot_reads_it(precision, atom):
    assert explain("sm_80", "float32", precision=precision).atom == atom
    with jax.default_matmul_precision(precision):
        assert explain("sm_90", "float32").atom == {"tf32": "wgmma"}.get(atom, atom)


@pytest.mark.parametrize(
    ("head_dim", "value_dim", "family", "reason"),
    [
        *((dim, dim, "sm90", "Hopper") for dim in (8, 72, 80, 96, 160, 256)),
        (192, 128, "sm90", "Hopper"),
        (100, 100, "warp", "multiples of 8 up to 576, not 100"),
        (64, 584, "warp", "multiples of 8 up to 576, not 584"),
    ],
)
def test_family_on_hopper(head_dim, value_dim, family, reason):
    explanation = explain("sm_90", head_dim=head_dim, value_dim=value_dim)
    assert explanation.family == family and reason in explanation.reason
    assert explanation.forward[0].name == f"attention_forward_{family}"
    assert reason in str(explanation) and f"attention_backward_{family}_dq" in str(explanation)


@pytest.mark.parametrize(
    ("atom", "like"),
    [("ampere", "sm_86"), ("tf32", "sm_86"), ("turing", "sm_75"), ("volta", "sm_70"), ("fma", "sm_50")],
)
def test_forced_atom_runs_the_weakest_gpus_kernels(atom, like):
    def configs(explanation):
        return [kernel.source.splitlines()[-2] for kernel in explanation.forward + explanation.backward]

    dtype = "float32" if atom == "tf32" else "float16"
    for head_dim in (64, 128, 300):
        forced = explain("sm_90", dtype, head_dim, implementation=f"cuda:{atom}")
        assert (forced.family, forced.atom) == ("warp", atom)
        assert configs(forced) == configs(explain(like, dtype, head_dim))


@pytest.mark.parametrize(
    ("device", "options", "message"),
    [
        ("sm_80", {"implementation": "cuda:sm90"}, "need compute capability 9.0, not 8.0"),
        ("sm_90", {"implementation": "cuda:sm90", "head_dim": 20}, "multiples of 8 up to 576, not 20"),
        ("sm_75", {"implementation": "cuda:ampere"}, "needs compute capability 8.0, and this GPU has 7.5"),
        ("sm_90", {"implementation": "cuda:volta"}, "takes only float16"),
        (
            "sm_90",
            {"implementation": "cuda:tf32", "dtype": "float32", "precision": "highest"},
            "takes only float32 below",
        ),
        ("sm_90", {"head_dim": 65537}, "head dims up to 65536, but got 65537"),
        ("h100", {}, "device must be a jax.Device or one of sm_50, "),
    ],
)
def test_refusals(device, options, message):
    with pytest.raises(ValueError, match=message):
        explain(device, **options)


def test_gpu_may_be_named_by_its_model():
    assert explain("H100") == explain("sm_90") != explain("A100")


def test_gpu_before_maxwell_is_refused():
    with pytest.raises(ValueError, match=r"5\.0 or later, and this GPU has 3\.7"):
        plans.kernels(plans.problem(), _extension.Device(37, 13, 48 << 10, 1 << 20))


def test_plain_jax_is_explained_too():
    cpu = jax.devices("cpu")[0]
    assert str(explain(cpu)) == "xla: the device is not an NVIDIA GPU"
    with jax.default_device("cpu"):
        assert explain(None).family == "xla"
    assert explain("sm_90a", implementation="xla").family == "xla"
    assert "empty" in explain("sm_90", length=0).reason
    with pytest.raises(ValueError, match="needs a CUDA device"):
        explain(cpu, implementation="cuda:warp")


def test_shift_pass_is_for_all_heads_only_where_a_kernel_gives_a_tables_gradient():
    def has_it(table, **options):
        explanation = explain("sm_90", score_mod=lambda s, b, h, p, j: s + jnp.asarray(table)[h], **options)
        (kernel,) = (kernel for kernel in explanation.backward if kernel.name.endswith("_shift"))
        return "key_flags" not in kernel.source

    assert has_it(np.ones(4, np.float32))
    assert not has_it(np.ones(4, np.int32)) and not has_it(np.ones(4, np.float32), reproducible=True)


def test_explain_takes_what_attention_takes():
    x = np.ones((8, 2, 64), np.float32)
    assert jax_fmha.explain(x, jnp.asarray(x), x, None, None, is_causal=True, device="sm_80").atom == "tf32"
    masked = jax_fmha.explain(x, x, x, None, jax.ShapeDtypeStruct((8, 8), bool), device="sm_80")
    assert [kernel.name for kernel in masked.forward] == [
        "attention_pack_mask",
        "attention_build_block_mask",
        "attention_forward_warp",
    ]
    with pytest.raises(ValueError, match="bias must broadcast"):
        jax_fmha.explain(x, x, x, x)
    with pytest.raises(TypeError, match="key must be an array"):
        jax_fmha.explain(x, "x", x)
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("t, 2, 64"), "float32")
    with pytest.raises(TypeError, match="got symbolic ones"):
        jax_fmha.explain(symbolic, x, x, device="sm_80")


@pytest.mark.gpu
def test_default_device_is_the_real_gpu():
    capability = jax.devices()[0].compute_capability.replace(".", "")
    assert explain(None).forward[0].architecture.rstrip("a") == f"sm_{capability}"


@pytest.mark.gpu
def test_default_device_follows_the_arrays_and_the_context():
    cpu = jax.devices("cpu")[0]
    x = jnp.ones((8, 2, 64))
    assert jax_fmha.explain(x, x, x).family == "warp"
    assert jax_fmha.explain(*jax.device_put((x, x, x), cpu)).family == "xla"
    with jax.default_device(cpu):
        assert explain(None).family == "xla"


def test_python_and_the_planner_know_the_same_names():
    forced = {name.partition(":")[2] for name in typing.get_args(Implementation)}
    assert forced == {"", *_extension.forcible_names()}


def legal_problems():
    rng = random.Random(0)

    def size(most_bits):
        return rng.randint(1, 2 ** rng.randint(0, most_bits))

    def extras(batches, heads, queries, keys):
        def pairs():
            return rng.choice([None, [rng.choice([1, n]) for n in (batches, heads, queries, keys)]])

        names = "bounds", "segments", "softcap", "alibi", "sinks", "dropout", "traced_scale"
        flags = {name: rng.random() < 0.3 for name in names}
        bias, dtype = pairs(), rng.choice(["float16", "bfloat16", "float32"])
        return plans.extras(pairs(), bias, dtype, bias_gradient=bool(bias) and rng.random() < 0.5, **flags)

    equal = [(dim, dim) for dim in (*range(1, 300), 511, 512, 513, 1024, 4097, 65535, 65536)]
    aligned = itertools.product(range(8, 257, 8), repeat=2)
    for head_dim, value_dim in (*equal, *aligned, *((size(16), size(16)) for _ in range(500))):
        key_heads = size(3)
        for dtype in ("float16", "bfloat16", "float32"):
            keys = rng.choice([size(14), 8 * size(11)])  # A bias is staged only where its rows are aligned.
            queries, keys = (size(7), size(7)) if rng.random() < 0.2 else (size(14), keys)  # The short pass.
            shape = batches, heads, queries, keys = size(3), key_heads * size(3), queries, keys
            yield plans.problem(
                dtype, head_dim, value_dim=value_dim, batches=batches, queries=queries, keys=keys,
                key_heads=key_heads, query_heads=heads, causal=rng.random() < 0.5,
                extras=extras(*shape) if rng.random() < 0.5 else plans.extras(),
                reproducible=rng.random() < 0.3, full_precision=rng.random() < 0.5,
            )  # fmt: skip


@pytest.mark.parametrize("name", plans.DEVICES)
def test_every_legal_problem_gets_a_plan_that_fits(name):
    device = plans.DEVICES[name]
    for problem in legal_problems():
        # The planner itself checks the scratch memory.
        for kernel in (*plans.kernels(problem, device), *plans.shift_kernels(problem, device)):
            assert kernel.shared_bytes <= device.shared_bytes_per_block
            assert kernel.blocks > 0 and 0 < kernel.threads <= 1024
        sizes = problem.queries, problem.keys, problem.head_dim, problem.value_dim
        if problem.dtype != "float32" and max(sizes) <= _extension.ALWAYS_SHORT:
            assert plans.backward_kernels(problem, device)[-1].name == "attention_backward_short"


@pytest.mark.parametrize("name", plans.DEVICES)
def test_every_dense_product_gets_a_kernel_that_fits(name):
    rng, device = random.Random(0), plans.DEVICES[name]
    for dtype in ("float16", "bfloat16", "float32", "float64", "int8") * 40:
        sizes = [rng.choice([1, 16]) * rng.randint(1, 2 ** rng.randint(0, 12)) for _ in range(3)]
        problem = plans.dense(
            dtype, [rng.random() < 0.5 for _ in "ab"], sizes, rng.randint(1, 3), rng.random() < 0.5
        )
        assert 0 < plans.dense_kernel(problem, device).shared_bytes <= device.shared_bytes_per_block
