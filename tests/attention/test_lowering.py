"""What reaches XLA on each platform. This needs no GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import jax_fmha


def operands(length=1024, heads=(8, 2), head_dim=128, dtype=jnp.bfloat16, batch=(16,)):
    return [
        jax.ShapeDtypeStruct((*batch, length, n, head_dim), dtype) for n in (heads[0], heads[1], heads[1])
    ]


def training(**options):
    return jax.grad(lambda *x: jax_fmha.attention(*x, **options).astype(jnp.float32).sum(), (0, 1, 2))


def lowered(function, arguments, platform="cuda"):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def kernel_calls(text):
    return re.findall(r"custom_call @jax_fmha_attention_(\w+)", text)


def test_forward_is_one_call_and_nothing_else():
    text = lowered(functools.partial(jax_fmha.attention, is_causal=True, scale=0.25), operands())
    operations = re.findall(r"stablehlo\.(\w+)\b(?!.*tensor<(?:0x)?f32>\n)", text)  # All but empties.
    assert [name for name in operations if name != "optimization_barrier"] == ["custom_call"]
    assert "causal = true" in text and "scale = 2.500000e-01 : f32" in text


@pytest.mark.parametrize("head_dim", [20, 72, 128, 512])
def test_training_is_one_call_for_each_pass_with_no_padded_copy(head_dim):
    text = lowered(training(reproducible=True), operands(head_dim=head_dim))
    assert kernel_calls(text) == ["forward", "key_center", "backward"]
    assert "reproducible = true" in text
    assert not re.search(r"stablehlo\.(transpose|dot_general|while|pad)", text)


def with_bias(argnums):
    def loss(query, key, value, bias, mask):
        return jax_fmha.attention(query, key, value, bias, mask).astype(jnp.float32).sum()

    bias, mask = (
        jax.ShapeDtypeStruct((8, 1024, 1024), jnp.bfloat16),
        jax.ShapeDtypeStruct((16, 1, 1, 1024), bool),
    )
    return jax.grad(loss, argnums), [*operands(), bias, mask]


def test_shared_bias_and_its_gradient_are_never_expanded():
    text = lowered(*with_bias((0, 1, 2, 3)))
    assert kernel_calls(text) == ["forward", "key_center", "shift_gradient", "backward"]
    assert set(re.findall(r"tensor<([\dx]*)1024x1024x(\w+)>", text)) == {
        (batch, dtype) for batch in ("8x", "1x8x") for dtype in ("bf16", "f32")
    } - {("8x", "f32")}


def test_bias_gradient_that_nobody_uses_is_not_computed():
    every_gradient, arguments = with_bias((0, 1, 2, 3))
    assert "1024x1024xf32" not in lowered(lambda *x: every_gradient(*x)[:3], arguments)
    assert "1024x1024xf32" not in lowered(*with_bias((0, 1, 2)))


def test_forced_atom_is_in_the_program():
    assert lowered(training(implementation="cuda:fma"), operands()).count('forced = "fma"') == 2


@pytest.mark.parametrize(("platform", "implementation"), [("cpu", None), ("tpu", None), ("cuda", "xla")])
def test_portable_path_is_plain_hlo(platform, implementation):
    text = lowered(training(implementation=implementation), operands(), platform)
    assert "dot_general" in text and "custom_call" not in text


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (operands(head_dim=65537), ValueError, "head dims up to 65536, but got 65537"),
        (operands(length=2**29 + 1, batch=()), ValueError, "lengths up to 536870912"),
        (operands(batch=(2**20, 2**10)), ValueError, r"batch \* heads"),
    ],
)
def test_cuda_refuses_rather_than_falls_back(arguments, error, message):
    with pytest.raises(error, match=message + '.*implementation="xla"'):
        lowered(jax_fmha.attention, arguments)
    with pytest.raises(error, match=message):
        jax.eval_shape(functools.partial(jax_fmha.attention, implementation="cuda"), *arguments)


def test_forcing_cuda_on_another_platform_is_refused():
    with pytest.raises(ValueError, match="needs a CUDA device"):
        lowered(functools.partial(jax_fmha.attention, implementation="cuda"), operands(), "cpu")


def test_precision_is_read_when_tracing():
    with jax.default_matmul_precision("highest"):
        traced = jax.jit(lambda *x: jax_fmha.attention(*x)).trace(*operands(dtype=jnp.float32))
    assert "HIGHEST" in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "HIGHEST" not in lowered(lambda *x: jax_fmha.attention(*x), operands(dtype=jnp.float32), "cpu")


@pytest.mark.parametrize("implementation", ["xla", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_extra_memory_is_linear(implementation):
    def temporary_bytes(length):
        function = jax.jit(training(is_causal=True, implementation=implementation))
        return (
            function.lower(*operands(length, (2, 2), batch=())).compile().memory_analysis().temp_size_in_bytes
        )

    assert temporary_bytes(131072) <= 4.2 * temporary_bytes(32768)
