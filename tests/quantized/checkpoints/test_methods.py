"""Each quantization method's variants, and the configs and tensors that it refuses."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.quantized.checkpoints import writers
from tests.quantized.checkpoints.writers import (
    AWQ,
    FP8,
    GPTQ,
    assert_decodes,
    compressed,
    named,
    write_folder,
)
from tests.quantized.rounding import rounded_weight

INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
INT8 = {"type": "int", "num_bits": 8, "strategy": "channel"}
NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
MXFP4 = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32}
FLOAT8 = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [32, 32]}
BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True}
ASYMMETRIC, GPTQMODEL = {"symmetric": False}, {"meta": {"quantizer": ["gptqmodel:4.2.5"]}}
WIDE = 2056  # Padded, and with several slabs.


def gptq(settings=None, zeros="less one", shape=(64, 24), **own):
    return GPTQ | own | (settings or {}), lambda: writers.gptq(*shape, zeros=zeros, **own)


def integers(weights, **options):
    return compressed(weights), lambda: writers.integers(bits=weights["num_bits"], **options)


VARIANTS = {
    "gptq": gptq(),
    "gptq_8bit": gptq(bits=8),
    "gptq_zero_borrows": gptq(GPTQMODEL, "words less one"),
    "gptq_8bit_zero_borrows": gptq(GPTQMODEL, "words less one", bits=8),
    "gptq_v2": gptq({"checkpoint_format": "gptq_v2"} | GPTQMODEL, "plain"),
    "gptq_v2_as_format": gptq({"format": "gptq_v2"}, "plain", sym=True),
    "gptq_one_group": gptq(group_size=-1, desc_act=True),
    "gptq_short_group_act_order": gptq(shape=(88, 20), desc_act=True),
    "gptq_wide_act_order": gptq(shape=(256, WIDE), desc_act=True),
    "gptq_8bit_wide_act_order": gptq(shape=(256, WIDE), bits=8, desc_act=True),
    "awq_wide": (AWQ, lambda: writers.awq(256, WIDE)),
    "ct_odd_sizes": integers(INT4 | ASYMMETRIC, shape=(21, 75), symmetric=False),
    "ct_wide": integers(INT4 | ASYMMETRIC, shape=(WIDE, 256), symmetric=False),
    "ct_stack": integers(INT4 | ASYMMETRIC, shape=(3, 24, 64), symmetric=False),
    "ct_act_order": integers(INT4 | {"actorder": "group"}, shape=(24, 75), act_order=True),
    "ct_int4_not_packed": integers(INT4 | ASYMMETRIC, shape=(21, 75), packed=False, symmetric=False),
    "ct_int8_packed": integers(INT8 | ASYMMETRIC, shape=(21, 75), tile=(1, None), symmetric=False),
    "ct_int8_tensor": integers(
        INT8 | ASYMMETRIC | {"strategy": "tensor"}, tile=(None, None), symmetric=False
    ),
    "ct_int8_block": integers(FLOAT8 | {"type": "int"}, shape=(40, 72), tile=(32, 32), packed=False),
    "ct_fp8_block": (compressed(FLOAT8), lambda: writers.fp8(scales_part=".weight_scale")),
    "ct_nvfp4_wide": (compressed(NVFP4), lambda: writers.fp4((WIDE, 64))),
    "ct_mxfp4": (compressed(MXFP4), lambda: writers.fp4(group_size=32)),
    "fp8_short_blocks_wide": (FP8, lambda: writers.fp8((WIDE, 72))),
    "fp8_stack_e8m0": (FP8, lambda: writers.fp8((2, 40, 72), scales_dtype=jnp.float8_e8m0fnu)),
    "fp8_tensor": (
        {"quant_method": "fp8"},
        lambda: writers.fp8(tile=(None, None), scales_part=".weight_scale"),
    ),
    "fp8_channel": ({"quant_method": "fp8"}, lambda: writers.fp8(tile=(1, None))),
    "bnb_straddling_wide": (BNB, lambda: writers.nf4(WIDE, 100, storage=jnp.bfloat16)),
    "bnb_odd_sizes": (BNB, lambda: writers.nf4(21, 75)),
    "bnb_without_method": ({"load_in_4bit": True, "load_in_8bit": False}, writers.nf4),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.filterwarnings("error:.*zero points")
def test_variant_decodes(variant, tmp_path):
    settings, write = VARIANTS[variant]
    parts, values = write()
    tensors = named("layer", parts | {".bias": np.ones(values.shape[-1], np.float16)})
    checkpoint = jax_fmha.load_checkpoint(write_folder(tmp_path, settings, tensors))
    assert list(checkpoint) == ["layer.bias", "layer.weight"]
    assert_decodes(checkpoint["layer.weight"], values)


def assert_all_decode(folder, settings, layers):
    tensors = {key: x for name, (parts, _) in layers.items() for key, x in named(name, parts).items()}
    head = np.ones((8, 64), np.float16)
    checkpoint = jax_fmha.load_checkpoint(write_folder(folder, settings, tensors | {"head.weight": head}))
    np.testing.assert_array_equal(checkpoint["head.weight"], head, strict=True)
    for name, (_, values) in layers.items():
        assert_decodes(checkpoint[f"{name}.weight"], values)
    return checkpoint


def test_gptq_layers_with_settings_of_their_own(tmp_path):
    dynamic = {"+:.*b": {"bits": 8, "group_size": 16}, "+:.*c": {"sym": False}, "-:head": {}}
    layers = {
        "a": writers.gptq(sym=True),
        "b": writers.gptq(bits=8, group_size=16, sym=True),
        "c": writers.gptq(),
    }
    checkpoint = assert_all_decode(tmp_path, GPTQ | {"sym": True, "dynamic": dynamic}, layers)
    assert [checkpoint[f"{name}.weight"].zero_points is None for name in layers] == [False, True, False]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("zeros", ["wrapped", "not masked", "words less one"])
def test_zero_point_of_0_from_an_unnamed_writer_warns(zeros, bits, tmp_path):
    """As Neural Compressor, AutoGPTQ and GPTQModel store it."""
    parts, values = writers.gptq(bits=bits, zeros=zeros)
    checkpoint = jax_fmha.load_checkpoint(write_folder(tmp_path, GPTQ | {"bits": bits}, named("a", parts)))
    with pytest.warns(UserWarning, match=r"model\.safetensors: a\.qzeros has zero points of 0") as caught:
        weight = checkpoint["a.weight"]
    assert caught[0].filename == __file__
    assert np.allclose(jax_fmha.dequantize(weight), values) == (zeros == "wrapped")


def test_several_config_groups(tmp_path):
    layers = {
        "a": writers.integers(),
        "b": writers.integers(bits=8, tile=(1, None), packed=False),
        "c": writers.fp8((2, 64), scales_part=".weight_scale"),
        "d": writers.fp8((2, 64), (1, None), ".weight_scale"),  # Its scales have the transposed shape of c's.
        "e": writers.fp4(),
        "f": writers.fp4(group_size=32),
    }
    groups = INT4, INT8, FLOAT8, FLOAT8 | {"strategy": "channel"}, NVFP4, MXFP4, None
    assert_all_decode(tmp_path, compressed(*groups, format="mixed-precision", ignore=["re:head"]), layers)


def test_config_that_quantizes_only_the_cache(tmp_path):
    assert_all_decode(tmp_path, compressed(format="dense", kv_cache_scheme=INT8), {})


@pytest.mark.parametrize("g_idx", [None, np.zeros(64, np.int32)], ids=["missing", "zeros"])
def test_gptq_without_act_order_needs_no_groups(g_idx, tmp_path):
    parts, values = writers.gptq()
    assert_all_decode(tmp_path, GPTQ, {"a": (changed(parts, {".g_idx": g_idx}), values)})


@pytest.mark.parametrize("bits", [4, 8])
def test_gptqs_group_of_zeros_does_not_coarsen_its_output_in_8_bits(bits, tmp_path):
    parts, values = writers.gptq(bits=bits, sym=True)
    parts[".qweight"][bits:, 1:] = writers.words(np.full((32, 23), 2 ** (bits - 1)), bits, 0)
    parts[".qweight"][-1, -1] += 1  # Nearly a group of zeros.
    parts[".scales"][1, 1:-1] = 0.5
    values[32:, 1:], values[-32 // bits, -1] = 0, parts[".scales"][1, -1]
    weight = assert_all_decode(tmp_path, GPTQ | {"bits": bits, "sym": True}, {"a": (parts, values)})[
        "a.weight"
    ]
    assert np.linalg.norm(rounded_weight(weight) - values) < 0.02 * np.linalg.norm(values)


def test_parts_that_compressed_tensors_left_unused(tmp_path):
    parts, values = writers.integers()
    parts |= {".weight_zero_point": np.zeros((24, 2), np.int8), ".weight_g_idx": np.full(64, -1, np.int32)}
    weight = assert_all_decode(tmp_path, compressed(INT4), {"a": (parts, values)})["a.weight"]
    assert weight.zero_points is None and weight.input_order is None


def test_layers_that_share_an_act_order_concatenate(tmp_path):
    layers = {name: writers.gptq(desc_act=True, seed=seed) for seed, name in enumerate("qk")}
    checkpoint = assert_all_decode(tmp_path, GPTQ | {"desc_act": True}, layers)
    fused = jax_fmha.QuantizedWeight.concatenate([checkpoint["q.weight"], checkpoint["k.weight"]])
    assert_decodes(fused, np.concatenate([values for _, values in layers.values()], 1))


def in_order(layer):
    parts, values = layer
    return changed(parts, {".weight_g_idx": np.full(64, -1, np.int32)}), values


ORDERED, ORDERED_GROUP = {"desc_act": True}, INT4 | {"actorder": "group"}
ALIKE = {
    "gptq": (GPTQ | ORDERED, lambda: [writers.gptq(), writers.gptq(**ORDERED)]),
    "gptq_dynamic": (
        GPTQ | {"sym": True, "dynamic": {"+:1": ORDERED | {"sym": False}}},
        lambda: [writers.gptq(sym=True), writers.gptq(**ORDERED)],
    ),
    "ct": (
        compressed(INT4, ORDERED_GROUP),
        lambda: [in_order(writers.integers()), writers.integers(act_order=True)],
    ),
}


@pytest.mark.parametrize("case", ALIKE)
def test_experts_stack_whatever_their_orders_and_zero_points(case, tmp_path):
    settings, write = ALIKE[case]
    layers = {str(i): layer for i, layer in enumerate(write())}
    checkpoint = assert_all_decode(tmp_path, settings, layers)
    stack = jax.tree.map(lambda *x: jnp.stack(x), *(checkpoint[f"{i}.weight"] for i in layers))
    assert_decodes(stack, np.stack([values for _, values in layers.values()]))


@pytest.mark.parametrize(("own", "size"), [({"static_groups": True}, 32), ({"group_size": -1}, -1)])
def test_act_order_that_scatters_no_group_gives_no_order(own, size, tmp_path):
    checkpoint = assert_all_decode(tmp_path, GPTQ | ORDERED | own, {"a": writers.gptq(group_size=size)})
    assert checkpoint["a.weight"].input_order is None


def changed(parts, changes):
    return {key: x for key, x in (parts | changes).items() if x is not None}


def refusal(folder, settings, parts):
    with pytest.raises(ValueError) as error:
        jax_fmha.load_checkpoint(write_folder(folder, settings, named("layer", parts)))
    assert str(folder / "config.json") in str(error.value)
    return str(error.value)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "hqq"}, "quant_method must be gptq or awq or .* but is 'hqq'"),
        ({"bits": 4, "group_size": 64}, "quant_method must be .* but is None"),
        (GPTQ | {"bits": 3}, "bits must be 4 or 8, but is 3"),
        (GPTQ | {"group_size": 8}, "group_size must be -1, or an integer of 16 or more, but is 8"),
        (GPTQ | {"group_size": 32.0}, "group_size must be -1, or an integer"),
        (GPTQ | {"bits": "4"}, "bits must be 4 or 8, but is '4'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format must be False"),
        (
            GPTQ | {"checkpoint_format": "marlin"},
            "checkpoint_format must be gptq or gptq_v2, but is 'marlin'",
        ),
        (GPTQ | {"format": "bitblas"}, "format must be gptq or gptq_v2, but is 'bitblas'"),
        (GPTQ | {"format": "gptq", "checkpoint_format": "gptq_v2"}, "the same as checkpoint_format"),
        (GPTQ | {"dynamic": {"x": {"bits": 2}}}, "dynamic.x.bits must be 4 or 8, but is 2"),
        (GPTQ | {"dynamic": {"x": {"group_size": 48}}}, "group sizes that divide one another"),
        (GPTQ | {"dynamic": ["x"]}, "dynamic must be an object"),
        (AWQ | {"version": "gemv"}, "version must be gemm, but is 'gemv'"),
        (AWQ | {"version": "exllama"}, "version must be gemm, but is 'exllama'"),
        (AWQ | {"backend": "llm-awq"}, "backend must be .* but is 'llm-awq'"),
        (AWQ | {"bits": 8}, "bits must be 4, but is 8"),
        (FP8 | {"weight_block_size": [128]}, r"weight_block_size must be \[outputs, inputs\]"),
        (compressed(INT4, format="marlin-24"), "format must be .* but is 'marlin-24'"),
        (compressed(INT4, format="dense"), "format must be .* but is 'dense'"),
        (compressed(INT4, transform_config={"config_groups": {"R1": {}}}), "transform_config must be empty"),
        (compressed(INT4, sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config.format must be"),
        (compressed(INT4 | {"num_bits": 2}), "group_0.weights.num_bits must be 4 or 8, but is 2"),
        (compressed(INT4 | {"type": "codebook"}), "type must be int or float, but is 'codebook'"),
        (compressed(INT4 | {"strategy": "attn_head"}), "strategy must be .* but is 'attn_head'"),
        (compressed(NVFP4 | ASYMMETRIC), "symmetric must be True"),
        (compressed(NVFP4 | {"group_size": 64}), "group_size must be 16 or 32, but is 64"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_unsupported_config_is_refused_by_name(settings, cause, tmp_path):
    assert re.search(
        f"{cause}.*, so layer.* cannot be decoded", refusal(tmp_path, settings, writers.gptq()[0])
    )


ONE = np.ones(1, np.float32)


@pytest.mark.parametrize(
    ("settings", "write", "changes", "cause"),
    [
        (GPTQ | {"bits": 8}, writers.gptq, {}, r"scales must have shape \(1, 24\) .* bits 8"),
        (GPTQ | {"bits": 8, "group_size": 16}, writers.gptq, {}, r"qzeros must have shape \(2, 6\)"),
        (GPTQ | {"group_size": 16}, writers.gptq, {}, r"scales .* group_size 16, but has \(2, 24\)"),
        (GPTQ, writers.gptq, {".scales": None}, "qweight needs layer.scales, which is missing"),
        (GPTQ, writers.gptq, {".qweight": None}, "qzeros needs layer.qweight"),
        (
            GPTQ,
            writers.gptq,
            {".qweight": np.ones((16, 24), np.int16)},
            "qweight must be int32, but is int16",
        ),
        (GPTQ, writers.gptq, {".qweight": np.ones((0, 24), np.int32)}, "qweight must be a matrix"),
        (GPTQ, writers.gptq, {".weight": ONE}, r"weight \(float32\) belongs to a quantized layer"),
        (GPTQ | {"desc_act": True}, writers.gptq, {".g_idx": None}, "qweight needs layer.g_idx"),
        (
            GPTQ | {"sym": True},
            lambda: writers.gptq(sym=True, zeros="plain"),
            {},
            "qzeros .* of 9.*'gptq_v2'",
        ),
        (GPTQ | {"sym": True, "format": "gptq_v2"}, lambda: writers.gptq(sym=True), {}, "qzeros .* of 7"),
        (GPTQ, writers.awq, {}, "scales must have shape"),
        (AWQ, writers.gptq, {}, "scales must have shape .* AWQ's gemm packing"),
        (
            GPTQ,
            writers.fp8,
            {},
            r"weight.* belongs to a quantized layer, but to none that quant_method 'gptq'",
        ),
        (None, writers.gptq, {}, "g_idx belongs to a quantized layer, but .* has no quantization_config"),
        (
            FP8 | {"weight_block_size": [64, 64]},
            writers.fp8,
            {},
            r"weight_scale_inv must have shape \(1, 2\)",
        ),
        (FP8, writers.fp8, {".weight_scale_inv": None}, r"weight \(float8_e4m3fn\) belongs to a quantized"),
        (FP8, writers.fp8, {".weight_scale_2": ONE}, "weight_scale_2 .* belongs to a quantized layer"),
        (FP8, writers.fp8, {".weight": np.ones((40, 72), jnp.float8_e5m2)}, "weight must be float8_e4m3fn"),
        (compressed(INT4 | {"num_bits": 8}), writers.integers, {}, "weight_packed must have .* num_bits 8"),
        (compressed(INT4 | ASYMMETRIC), writers.integers, {}, "weight_packed needs layer.weight_zero_point"),
        (
            compressed(INT4 | {"actorder": True}),
            writers.integers,
            {},
            "weight_packed needs layer.weight_g_idx",
        ),
        (compressed(INT8, FLOAT8), writers.integers, {}, "weight_packed must have shape"),
        (
            compressed(NVFP4),
            writers.fp4,
            {".weight_global_scale": None},
            "weight_packed needs .*global_scale",
        ),
        (compressed(MXFP4), writers.fp4, {}, "weight_global_scale has no meaning for mxfp4"),
        (BNB, writers.nf4, {".weight.absmax": ONE}, r"weight.absmax must have shape \(24,\)"),
        (
            BNB | {"load_in_4bit": False, "load_in_8bit": True},
            writers.nf4,
            {},
            "weight.* belongs to a quantized",
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_config_that_disagrees_with_its_tensors_is_refused(settings, write, changes, cause, tmp_path):
    message = refusal(tmp_path, settings, changed(write()[0], changes))
    assert re.search(rf"model\.safetensors: layer\.{cause}", message)


def test_gpt_oss_scales_without_their_blocks_are_refused(tmp_path):
    parts = {"_scales": np.ones((2, 8, 1), np.uint8)}
    assert "layer_scales (uint8) belongs to a quantized" in refusal(
        tmp_path, {"quant_method": "mxfp4"}, parts
    )


def test_quantized_config_needs_a_quantized_layer(tmp_path):
    assert "no tensor is named like NAME.qweight" in refusal(tmp_path, GPTQ, {".weight": np.ones((2, 2))})


@pytest.mark.parametrize(
    ("settings", "write", "changes", "cause"),
    [
        (GPTQ, writers.gptq, {".g_idx": np.arange(64) // 33}, "g_idx must put 32 inputs in each group"),
        (GPTQ, writers.gptq, {".g_idx": np.arange(64) // 32 - 1}, "g_idx must .* from -1 to 0"),
        (
            compressed(INT4),
            lambda: writers.integers(bits=8, packed=False),
            {},
            "weight has values outside -8",
        ),
    ],
    ids=["unequal groups", "negative group", "wide codes"],
)
def test_values_that_disagree_are_refused_when_read(settings, write, changes, cause, tmp_path):
    tensors = named("layer", changed(write()[0], changes))
    checkpoint = jax_fmha.load_checkpoint(write_folder(tmp_path, settings, tensors))
    with pytest.raises(ValueError, match=rf"model\.safetensors: layer\.{cause}"):
        checkpoint["layer.weight"]
