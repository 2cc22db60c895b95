"""Tiny GGUF and GPTQ checkpoints give what their dequantized twins give."""

import json
import re
import shutil

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers
from gguf import GGMLQuantizationType as Type
from tokenizers import normalizers, pre_tokenizers, processors

import jax_fmha
from examples import finetune, generate, perplexity
from examples.llama import weights
from examples.llama.checkpoint import Checkpoint
from examples.llama.layers import SideBySide
from examples.text import read_prose
from tests.examples.commands import IN_FLOAT32, refusal
from tests.pretrained import make_gguf, tiny_llama
from tests.pretrained.tiny_llama import CONFIGS, TOKENS

pytestmark = pytest.mark.usefixtures("float32_matmuls")

ONE_LAYER = {"num_hidden_layers": 1}  # Each kind of block is another program to compile.


def mixed_types(name):
    """As in Q4_K_M, the values' type differs from the queries' and keys'. 48 inputs fit no block."""
    if "ffn_down.weight" in name:
        return Type.F16
    return Type.Q8_0 if re.search("attn_v|up_exps|^output", name) else Type.Q4_1


def write_gguf(folder, name, **options):
    """The file, and its twin's folder."""
    path, source = folder / "model.gguf", tiny_llama.write(folder / "source", name, **ONE_LAYER)
    rounded = make_gguf.convert(source, path, mixed_types, **options)
    return path, tiny_llama.write(folder / "twin", name, rounded, **ONE_LAYER)


def pack(codes):
    """Eight rows to a word, the first in its lowest bits."""
    shifted = np.uint32(codes).reshape(-1, 8, codes.shape[1]) << np.arange(0, 32, 4, np.uint32)[:, None]
    return shifted.sum(1, np.uint32).view(np.int32)


def write_gptq(folder, name):
    """Random codes in act-order, with two exceptions: the values stay float, and one expert is in order."""
    generator, floats = np.random.default_rng(0), tiny_llama.seeded_tensors(CONFIGS[name] | ONE_LAYER)
    packed = dict(floats)
    for key in [key for key in floats if re.search(r"[^v]_proj\.weight", key)]:
        layer, (outputs, inputs) = key.removesuffix(".weight"), packed.pop(key).shape
        codes = generator.integers(16, size=(inputs, outputs))
        zeros = generator.integers(6, 10, (inputs // 16, outputs))
        scales = np.float16(generator.uniform(0.1, 0.3, zeros.shape) / inputs**0.5)
        groups = np.arange(inputs, dtype=np.int32) // 16
        if "experts.2." not in key:  # Layers with the same input have the same order, but for the gates.
            groups = np.random.default_rng("gate" in key).permutation(groups)
        floats[key] = np.ascontiguousarray(((codes - zeros[groups]) * scales[groups]).T, np.float32)
        parts = {"qweight": pack(codes), "qzeros": pack(zeros.T - 1).T, "scales": scales, "g_idx": groups}
        packed |= {f"{layer}.{part}": np.ascontiguousarray(x) for part, x in parts.items()}
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 16, "desc_act": True, "sym": False}
    path = tiny_llama.write(folder / "gptq", name, packed, quantization_config=settings, **ONE_LAYER)
    return path, tiny_llama.write(folder / "twin", name, floats, **ONE_LAYER)


@pytest.fixture(scope="module")
def gguf_file(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("gguf"), "every-option")[0]


def widths(layer):
    parts = layer.layers if isinstance(layer, SideBySide) else [layer]
    return [(x.kernel if hasattr(x, "kernel") else x.kernels).shape[-1] for x in parts]


@pytest.mark.slow_except("gguf-every-option", "gptq-every-option")
@pytest.mark.parametrize(
    ("write", "name", "gate_up"),
    [
        pytest.param(write_gguf, "every-option", [96], id="gguf-every-option"),
        pytest.param(write_gguf, "qwen3", [96], id="gguf-qwen3"),
        pytest.param(write_gguf, "moe", [64, 64], id="gguf-moe"),
        pytest.param(write_gptq, "every-option", [48, 48], id="gptq-every-option"),
        pytest.param(write_gptq, "moe", [64, 64], id="gptq-moe"),
    ],
)
def test_logits_are_those_of_the_dequantized_twin(write, name, gate_up, tmp_path):
    model, twin = (Checkpoint(str(path)).load("float32") for path in write(tmp_path, name))
    np.testing.assert_allclose(model(jnp.asarray(TOKENS)), twin(jnp.asarray(TOKENS)), atol=2e-5)
    assert model.nbytes < twin.nbytes * 0.8
    assert (widths(model.blocks[0].qkv), widths(model.blocks[0].gate_up)) == ([96, 32], gate_up)


@pytest.mark.slow
def test_rows_of_a_quantized_embedding_are_padded_as_its_layout_says():
    weight = jax_fmha.quantize(np.random.default_rng(0).normal(size=(32, 40)).astype(np.float32), "nf4")
    tokens = jnp.arange(2049) * 7 % 40
    rows = jax_fmha.dequantize(weights.take_outputs(weight, tokens))
    np.testing.assert_array_equal(rows, jax_fmha.dequantize(weight)[:, tokens])


def test_experts_of_different_kinds_are_refused():
    with pytest.raises(ValueError, match="up_proj must be quantized alike"):
        weights.stack("up_proj", [jnp.ones((16, 16)), jax_fmha.quantize(jnp.ones((16, 16)), "int8")])


def words(digits):
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|" + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )  # fmt: skip
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    return [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]


# As in these models' tokenizer.json.
PRE_TOKENIZERS = {
    "smollm": [
        pre_tokenizers.Digits(individual_digits=True),
        pre_tokenizers.ByteLevel(add_prefix_space=False),
    ],
    "llama-bpe": words(r"\p{N}{1,3}"),
    "qwen2": words(r"\p{N}"),
}
TEXT = "IT'S 1234567 o'clock.\r\n\n   (Cafe\u0301, 東京 🙂)\t<think>x </s> if __name__:\n\n"


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_gguf_tokenizer_is_the_folders(pre, tmp_path):
    # It is trained on whole lines, so that its merges would cross the words' ends if nothing cut them.
    codec = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=pre == "llama-bpe"))
    codec.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=600, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), special_tokens=["<s>", "</s>"]
    )
    prose = read_prose(None)[:5000]
    codec.train_from_iterator([*prose.splitlines(), *[TEXT] * 20], trainer)
    codec.add_tokens(["<think>"])
    codec.add_special_tokens(["<|eot_id|>"])
    codec.pre_tokenizer = pre_tokenizers.Sequence(PRE_TOKENIZERS[pre])
    if pre == "qwen2":
        codec.normalizer = normalizers.NFC()
    if pre == "llama-bpe":
        codec.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    folder = tiny_llama.write(tmp_path, "qwen3", vocab_size=codec.get_vocab_size())
    codec.save(str(folder / "tokenizer.json"))
    make_gguf.convert(folder, tmp_path / "model.gguf", pre=pre)

    ours, theirs = (Checkpoint(str(path)).tokenizer() for path in (tmp_path / "model.gguf", folder))
    assert ours.encode(TEXT + prose) == theirs.encode(TEXT + prose)
    assert ours.encode_chat(TEXT, "Be brief.") == theirs.encode_chat(TEXT, "Be brief.")
    assert "".join(ours.stream([0], ours.encode("é 東<think></s>"))) == "é 東<think>"
    assert ours.stop_tokens == {1, codec.token_to_id("<|eot_id|>")}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.architecture", "gemma3", "general.architecture must be .* but got 'gemma3'"),
        ("llama.expert_count", 8, "num_experts of llama .* but got 8"),
        ("llama.rope.scaling.type", "yarn", "llama.rope.scaling.type .* but got 'yarn'"),
        ("llama.rope.scaling.factor", 4, "llama.rope.scaling.factor .* but got 4"),
        ("llama.rope.dimension_count", 8, "llama.rope.dimension_count must be 16, but got 8"),
        ("llama.embedding_length", 64, r"token_embd.weight .* \[258, 64\] .* \[258, 32\]"),
        ("tokenizer.ggml.model", "llama", "but is 'llama' with 'smollm'; give --tokenizer"),
        ("tokenizer.ggml.pre", "tekken", "but is 'gpt2' with 'tekken'; give --tokenizer"),
        ("tokenizer.ggml.merges", ["no such"], "cannot read the tokenizer"),
    ],
)
def test_unsupported_gguf_setting_is_named(key, value, message, tmp_path, capsys):
    def edit(writer):
        writer.kv_data[0].pop(key, None)
        {str: writer.add_string, int: writer.add_uint32, list: writer.add_array}[type(value)](key, value)

    path, _ = write_gguf(tmp_path, "every-option", edit=edit)
    tokenizer = [] if key.startswith("tokenizer") else ["--tokenizer", tmp_path / "source"]
    printed = refusal(generate, capsys, "Hi", "--model", path, "--tokens=1", *tokenizer)
    assert "model.gguf" in printed
    assert re.search(message, printed)


@pytest.mark.parametrize(
    ("command", "arguments"),
    [(generate, ["--tokens=1"]), (finetune, ["--context=8"]), (perplexity, ["--context=8"])],
)
def test_quantized_checkpoint_is_not_quantized_again(command, arguments, gguf_file, tmp_path, capsys):
    (text := tmp_path / "text").write_text("abcdefg" * 10)
    arguments = [*arguments, *([] if command is generate else ["--text", text])]
    arguments += ["--model", gguf_file, "--tokenizer", gguf_file.with_name("source"), "--format", "int4"]
    assert "quantized already (Q4_1), so it cannot become int4" in refusal(command, capsys, *arguments)


def test_method_is_found_wherever_it_is_kept(tmp_path):
    path, twin = write_gptq(tmp_path, "qwen3")
    make_gguf.convert(twin, tmp_path / "f16.gguf")
    assert [Checkpoint(str(x)).method for x in (path, twin, tmp_path / "f16.gguf")] == ["gptq", None, None]
    config = json.loads((path / "config.json").read_text())
    (path / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))
    (path / "config.json").write_text(json.dumps(config))
    assert Checkpoint(str(path)).method == "gptq"


def test_hub_gives_one_gguf_file(gguf_file, tmp_path, monkeypatch):
    def snapshot_download(name, allow_patterns):
        assert (name, allow_patterns) == ("someone/tiny", ["Q4/model.gguf"])
        (tmp_path / "Q4").mkdir()
        shutil.copy(gguf_file, tmp_path / "Q4")
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert Checkpoint("someone/tiny/Q4/model.gguf").config == Checkpoint(str(gguf_file)).config
    with pytest.raises(FileNotFoundError, match=r"missing\.gguf"):
        Checkpoint(str(tmp_path / "missing.gguf"))


@pytest.mark.slow
def test_perplexity_of_a_gguf_file_is_its_twins(gguf_file, capsys):
    twin, rows = gguf_file.with_name("twin"), []
    for model in (["--model", gguf_file, "--tokenizer", twin], ["--model", twin, "--formats=none"]):
        perplexity.main([*map(str, model), "--context=13", "--windows=2", "--like-llama-cpp", *IN_FLOAT32])
        rows.append(capsys.readouterr().out.splitlines()[-1].split())
    assert [row[0] for row in rows] == ["Q4_1", "none"]
    assert float(rows[0][2]) == pytest.approx(float(rows[1][2]), 1e-5)


@pytest.mark.slow
def test_adapters_on_a_gptq_mixture_teach_generate_the_text(tmp_path, capsys):
    path, text, out = write_gptq(tmp_path, "moe")[0], tmp_path / "text", tmp_path / "adapters"
    text.write_text("abcdefg" * 100)
    arguments = ["--model", str(path), "--context=16", "--steps=100", "--learning-rate=0.02", *IN_FLOAT32]
    finetune.main([*arguments, "--text", str(text), "--out", str(out)])
    before, after = map(float, re.findall(r"end of the text: (\S+)", capsys.readouterr().out))
    assert after < before / 20

    generate.main(["abc", "--raw", "--tokens=8", "--model", str(path), "--adapters", str(out), *IN_FLOAT32])
    printed = capsys.readouterr()
    assert printed.out == "defgabcd\n"
    assert "the checkpoint's gptq (held as int4 in blocks of 16)" in printed.err
