"""Checkpoints that the formats' own libraries wrote and decoded."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jax_fmha
from jax_fmha._quantized.weight import arrays_of
from tests.quantized.checkpoints.writers import assert_decodes, write_folder
from tests.quantized.test_matmul import backend as backend
from tests.support import products
from tests.support.paths import ROOT

DATA = ROOT / "tests/data/checkpoints"
with np.load(DATA / "decoded.npz") as file:
    DECODED = dict(file)
LAYER, EXPERTS = "model.layers.0.mlp.down_proj.weight", "model.layers.0.mlp.experts"
# The file, the entry, and its format with the arrays that it has beside codes and scales.
CASES = {
    "gptq_sym": ("gptq_4bit_sym", LAYER, "int4"),
    "gptq_asym": ("gptq_4bit_asym", LAYER, "int4 zero_points"),
    "gptq_act_order": ("gptq_4bit_act_order", LAYER, "int4 input_order"),
    "gptq_8bit": ("gptq_8bit", LAYER, "int8"),
    "awq": ("awq_gemm_4bit", LAYER, "int4 zero_points"),
    "ct_sym": ("ct_int4_sym", LAYER, "int4"),
    "ct_asym": ("ct_int4_asym", LAYER, "int4 zero_points"),
    "ct_int8": ("ct_w8a8_int8", LAYER, "int8"),
    "ct_fp8": ("ct_fp8_channel", LAYER, "fp8"),
    "ct_nvfp4": ("ct_nvfp4", LAYER, "nvfp4 output_scales"),
    "fp8_block": ("fp8_block", LAYER, "fp8"),
    "fp8_short_block": ("fp8_block", "model.layers.0.self_attn.kv_a_proj_with_mqa.weight", "fp8"),
    "gpt_oss_up": ("gpt_oss_mxfp4", f"{EXPERTS}.gate_up_proj", "mxfp4"),
    "gpt_oss_down": ("gpt_oss_mxfp4", f"{EXPERTS}.down_proj", "mxfp4"),
    "Q4_0": ("formats.gguf", "blk.0.attn_q.weight", "int4"),
    "Q4_1": ("formats.gguf", "blk.0.attn_k.weight", "uint4 offsets"),
    "Q5_0": ("formats.gguf", "blk.0.attn_v.weight", "int8"),
    "Q8_0": ("formats.gguf", "blk.0.attn_output.weight", "int8"),
    "Q4_K": ("formats.gguf", "blk.0.ffn_gate.weight", "uint4 offsets"),
    "Q5_K": ("formats.gguf", "blk.0.ffn_up.weight", "uint8 offsets"),
    "Q6_K": ("formats.gguf", "blk.0.ffn_down.weight", "int8"),
    "IQ4_NL": ("formats.gguf", "blk.1.attn_q.weight", "table table"),
    "MXFP4": ("formats.gguf", "blk.1.ffn_down_exps.weight", "mxfp4"),
}


def loaded(case):
    file, entry, _ = CASES[case]
    return jax_fmha.load_checkpoint(DATA / file)[entry]


def test_cases_are_all_the_quantized_entries_and_no_part_is_listed():
    assert {f"{file}/{entry}" for file, entry, _ in CASES.values()} == set(DECODED)
    files = {file for file, _, _ in CASES.values()}
    listed = {f"{file}/{entry}" for file in files for entry in jax_fmha.load_checkpoint(DATA / file)}
    biases = {f"gpt_oss_mxfp4/{EXPERTS}.{name}_proj_bias" for name in ("gate_up", "down")}
    assert listed == {*DECODED, *biases, "formats.gguf/blk.0.attn_norm.weight"}


@pytest.mark.parametrize("case", CASES)
def test_decodes_as_its_library_does(case):
    file, entry, kind = CASES[case]
    weight = loaded(case)
    assert_decodes(weight, DECODED[f"{file}/{entry}"], of_largest=2**-9 if case.endswith("_K") else 0)
    assert [weight.format, *list(arrays_of(weight))[2:]] == kind.split()
    assert all(isinstance(x, jax.Array) and not x.committed for x in jax.tree.leaves(weight))


def test_survives_saving(tmp_path):
    weights = {case: loaded(case) for case in CASES}
    save_file(jax.device_get(jax_fmha.to_state_dict(weights)), tmp_path / "saved.safetensors")
    restored = jax_fmha.from_state_dict(load_file(tmp_path / "saved.safetensors"))
    assert jax.tree.structure(restored) == jax.tree.structure(weights)
    for got, want in zip(jax.tree.leaves(restored), jax.tree.leaves(weights), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow_except("gptq_act_order-float16", "Q4_K-float16")
@pytest.mark.exhaustive_for("standin and bfloat16")
@pytest.mark.standin_atoms_for("Q5_K")
def test_multiplies_within_the_accuracy_rule(case, dtype, backend):
    weight = loaded(case)
    weight = weight[-1] if len(weight.shape) == 3 else weight
    problem, backend = backend.fit(products.Product(5, *weight.shape, dtype=dtype))
    rng = np.random.default_rng(0)
    x, d_y = (rng.standard_normal((5, n)).astype(problem.dtype) for n in weight.shape)
    assert not products.violations(backend, x, weight, None, d_y)


def test_experts_multiply_as_a_stack():
    checkpoint = jax_fmha.load_checkpoint(DATA / "gpt_oss_mxfp4")
    weight, bias = (checkpoint[f"{EXPERTS}.gate_up_proj{ending}"] for ending in ("", "_bias"))
    x = np.random.default_rng(0).standard_normal((6, 128)).astype(jnp.bfloat16)
    y = np.asarray(jax_fmha.quantized_ragged_dot(x, weight, [2, 0, 4], bias))
    values = DECODED[f"gpt_oss_mxfp4/{EXPERTS}.gate_up_proj"].astype(np.float64)
    for rows, expert in ((slice(2), 0), (slice(2, 6), 2)):
        assert not products.violation(y[rows], x[rows], values[expert], np.asarray(bias)[expert])


@pytest.mark.parametrize(("name", "flag"), [("nf4", "load_in_4bit"), ("int8", "load_in_8bit")])
def test_bitsandbytes_layers_are_those_of_from_bitsandbytes(name, flag, tmp_path):
    state_dict = load_file(ROOT / "tests/data/bitsandbytes/bnb_state_dict.safetensors")
    own = {key: x for key, x in state_dict.items() if key.startswith(name)}
    checkpoint = jax_fmha.load_checkpoint(
        write_folder(tmp_path, {"quant_method": "bitsandbytes", flag: True}, own)
    )
    assert set(checkpoint) == {f"{name}.weight"} | ({f"{name}.bias"} & own.keys())
    got, want = checkpoint[f"{name}.weight"], jax_fmha.from_bitsandbytes(state_dict, name)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), got, want)


def test_config_is_the_files_metadata():
    folder = DATA / "gptq_8bit"
    assert jax_fmha.load_checkpoint(folder).config == json.loads((folder / "config.json").read_text())
    assert jax_fmha.load_checkpoint(DATA / "formats.gguf").config == {
        "general.architecture": "llama",
        "general.name": "golden",
        "general.quantization_version": 2,
        "tokenizer.ggml.tokens": ["<s>", "</s>", "é", "你好"],
        "tokenizer.ggml.scores": [0.0, 0.0, -1.0, -2.0],
    }
