"""A published checkpoint gives what transformers gives."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples.llama.checkpoint import DEFAULT_MODEL, Checkpoint
from examples.llama.decoding import Generation
from examples.llama.model import Quantization
from examples.llama.scoring import cut_into_windows, perplexity
from examples.llama.tokenizer import Tokenizer
from examples.text import read_prose
from tests.support.paths import ROOT

# It downloads 270 MB. `make test` holds a tiny model to transformers instead, in test_llama.py.
pytestmark = [pytest.mark.exhaustive, pytest.mark.usefixtures("float32_matmuls")]

with np.load(ROOT / "tests/data/llama_reference.npz") as file:
    RECORDED = {name.removeprefix("smollm."): x for name, x in file.items()}
PROMPT, ANSWER = RECORDED["prompt"].tolist(), RECORDED["answer"].tolist()


@pytest.fixture(scope="module")
def checkpoint():
    return Checkpoint(os.environ.get("JAX_FMHA_TEST_SMOLLM", DEFAULT_MODEL))


def test_tokens_and_logits_are_those_of_transformers(checkpoint):
    tokenizer, question = Tokenizer(checkpoint), str(RECORDED["question"])
    assert tokenizer.encode_chat(question) == PROMPT
    assert "".join(tokenizer.stream(PROMPT, tokenizer.encode(question))) == question
    logits = np.asarray(checkpoint.load("float32")(jnp.array([PROMPT + ANSWER])))[0]
    error = np.abs(logits[:, RECORDED["columns"]] - RECORDED["logits"]).max()
    print(f"largest error {error:.2g}, among logits of up to {np.abs(RECORDED['logits']).max():.0f}")
    assert error < 1e-3
    np.testing.assert_allclose(np.log(np.exp(np.float64(logits)).sum(-1)), RECORDED["log_sum_exp"], atol=1e-3)


def test_greedy_answer_is_that_of_transformers(checkpoint):
    assert list(Generation(checkpoint.load("float32"), PROMPT, len(ANSWER))) == ANSWER


@pytest.mark.parametrize("format", ["dynamic8", "int8", "uint8"])
def test_8_bits_keep_the_perplexity_within_1_percent(checkpoint, format):
    dtype = "bfloat16" if jax.default_backend() == "gpu" else "float32"
    windows = cut_into_windows(Tokenizer(checkpoint).encode(read_prose(None)), 1024)[:4]
    plain, quantized = (perplexity(checkpoint.load(dtype, q), windows) for q in (None, Quantization(format)))
    assert quantized == pytest.approx(plain, rel=0.01)
