"""A published checkpoint gives what transformers gives."""

import json
import os
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_fmha
from examples import serve
from examples.llama.checkpoint import DEFAULT_MODEL, Checkpoint
from examples.llama.decoding import Generation
from examples.llama.layers import Quantization
from examples.llama.scoring import cut_into_windows, perplexity
from examples.text import read_prose
from jax_fmha.flax import _quantized_layer
from tests.examples.serving import paged_logits
from tests.pretrained import make_gguf
from tests.quantized import rounding
from tests.support.attention import int8
from tests.support.paths import ROOT

# It downloads 270 MB. `make test` holds a tiny model to transformers instead, in test_llama.py.
pytestmark = [pytest.mark.exhaustive, pytest.mark.usefixtures("float32_matmuls")]

with np.load(ROOT / "tests/data/llama_reference.npz") as file:
    RECORDED = {name.removeprefix("smollm."): x for name, x in file.items()}
PROMPT, ANSWER = RECORDED["prompt"].tolist(), RECORDED["answer"].tolist()


@pytest.fixture(scope="module")
def folder():
    files = ["*.json", "model.safetensors"]
    given = os.environ.get("JAX_FMHA_TEST_SMOLLM")
    return Path(given or huggingface_hub.snapshot_download(DEFAULT_MODEL, allow_patterns=files))


@pytest.fixture(scope="module")
def checkpoint(folder):
    return Checkpoint(str(folder))


def test_tokens_and_logits_are_those_of_transformers(checkpoint):
    tokenizer, question = checkpoint.tokenizer(), str(RECORDED["question"])
    assert tokenizer.encode_chat(question) == PROMPT
    assert "".join(tokenizer.stream(PROMPT, tokenizer.encode(question))) == question
    logits = np.asarray(checkpoint.load("float32")(jnp.array([PROMPT + ANSWER])))[0]
    error = np.abs(logits[:, RECORDED["columns"]] - RECORDED["logits"]).max()
    print(f"largest error {error:.2g}, among logits of up to {np.abs(RECORDED['logits']).max():.0f}")
    assert error < 1e-3
    np.testing.assert_allclose(np.log(np.exp(np.float64(logits)).sum(-1)), RECORDED["log_sum_exp"], atol=1e-3)


def test_greedy_answer_is_that_of_transformers(checkpoint):
    assert list(Generation(checkpoint.load("float32"), PROMPT, len(ANSWER))) == ANSWER


def test_gguf_file_has_the_same_tokens_and_answer(folder, checkpoint, tmp_path):
    make_gguf.convert(folder, tmp_path / "smollm.gguf")
    file = Checkpoint(str(tmp_path / "smollm.gguf"))
    assert file.tokenizer().encode(read_prose(None)) == checkpoint.tokenizer().encode(read_prose(None))
    assert file.tokenizer().encode_chat(str(RECORDED["question"])) == PROMPT
    assert list(Generation(file.load("float32"), PROMPT, len(ANSWER))) == ANSWER


@pytest.mark.parametrize("format", ["dynamic8", "int8", "uint8"])
def test_8_bits_keep_the_perplexity_within_1_percent(checkpoint, format):
    dtype = "bfloat16" if jax.default_backend() == "gpu" else "float32"
    windows = cut_into_windows(checkpoint.tokenizer().encode(read_prose(None)), 1024)[:4]
    plain, quantized = (perplexity(checkpoint.load(dtype, q), windows) for q in (None, Quantization(format)))
    assert quantized == pytest.approx(plain, rel=0.01)


def test_8_bit_attention_keeps_the_perplexity_within_3_percent(checkpoint, monkeypatch):
    """Without a Hopper, plain JAX rounds the queries and keys as the kernels do."""

    def attend(query, key, value, start):
        if jax.default_backend() == "gpu":
            return int8.on_hopper(query, key, value, is_causal=True)
        return int8.float32_attention(query, key, value, is_causal=True, in_int8=True)

    model = checkpoint.load("bfloat16" if jax.default_backend() == "gpu" else "float32")
    windows = cut_into_windows(checkpoint.tokenizer().encode(read_prose(None)), 1024)[:4]
    plain = perplexity(model, windows)
    monkeypatch.setattr("examples.llama.model.causal_attention", attend)
    rounded = perplexity(model, windows)
    print(f"{plain:.3f} as usual, {rounded:.3f} in 8 bits ({rounded / plain - 1:+.2%})")
    assert rounded == pytest.approx(plain, rel=0.03) and rounded != plain


@pytest.mark.parametrize(
    ("format", "block_size"), [("int8", 64), ("int8", None), ("fp8", 64), ("fp8", 128), ("int4", 64)]
)
def test_8_bit_products_keep_the_perplexity_within_3_percent(checkpoint, format, block_size, monkeypatch):
    """The model is too small to gain by them, so they are forced. Without a GPU, plain JAX rounds alike."""
    on_gpu = jax.default_backend() == "gpu"

    def forced(x, w, bias, precision, implementation):
        return jax_fmha.quantized_matmul(x, w, bias, precision=precision, implementation="cuda:sm90")

    monkeypatch.setattr(_quantized_layer, "quantized_matmul", forced if on_gpu else rounding.quantized_matmul)
    windows = cut_into_windows(checkpoint.tokenizer().encode(read_prose(None)), 1024)[:8]
    dtype = "bfloat16" if on_gpu else "float32"
    plain, rounded = (
        perplexity(checkpoint.load(dtype, Quantization(format, block_size, precision=x)), windows)
        for x in (None, "8bit")
    )
    print(f"{format}, {block_size}: {plain:.3f}, in 8 bits {rounded:.3f} ({rounded / plain - 1:+.2%})")
    assert rounded != plain and rounded == pytest.approx(plain, rel=0.03)


def test_served_answers_are_those_of_each_prompt_alone(folder, checkpoint, capsys):
    limit = 32
    serve.main(["--model", str(folder), "--format=none", "--dtype=float32", f"--tokens={limit}"])
    out, err = capsys.readouterr()
    served = [json.loads(line) for line in out.splitlines()]
    model, tokenizer = checkpoint.load("float32"), checkpoint.tokenizer()
    prompts = [tokenizer.encode_chat(x["prompt"]) for x in served]
    print(f"{err}\nprompts of {min(map(len, prompts))} to {max(map(len, prompts))} tokens")

    def alone(prompt):
        """With a plain cache, of one size for all, so that only the prompt's step compiles again."""
        tokens, cache = prompt, model.empty_cache(1, max(map(len, prompts)) + limit)
        for _ in range(limit):
            logits, cache = model.extend(jnp.array([tokens], jnp.int32), cache)
            if (tokens := logits.argmax(-1).tolist())[0] in tokenizer.stop_tokens:
                return
            yield tokens[0]

    assert len(served) == 32
    assert [x["answer"] for x in served] == ["".join(tokenizer.stream(x, alone(x))) for x in prompts]


def test_fp8_cache_keeps_the_perplexity_within_2_percent(checkpoint):
    model = checkpoint.load("bfloat16")
    windows = cut_into_windows(checkpoint.tokenizer().encode(read_prose(None)), 1024)[:8]

    def paged_perplexity(cache_dtype):
        steps = paged_logits(model, windows[:, :-1], cache_dtype, rows=256)
        targets = windows[:, 1:].reshape(-1, 256)
        losses = [
            optax.softmax_cross_entropy_with_integer_labels(*x) for x in zip(steps, targets, strict=True)
        ]
        return np.exp(np.mean(losses))

    unpaged, plain, fp8 = perplexity(model, windows), *map(paged_perplexity, ["bfloat16", "float8_e4m3fn"])
    print(f"no cache {unpaged:.3f}, bfloat16 {plain:.3f}, FP8 {fp8:.3f} ({fp8 / plain - 1:+.2%})")
    assert plain == pytest.approx(unpaged, rel=0.005)
    assert fp8 == pytest.approx(plain, rel=0.02)
