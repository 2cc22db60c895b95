"""A pretrained model keeps its sentence embeddings at 8 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_fmha.flax import QuantizedLinear, quantize_model
from tests.pretrained.minilm import MiniLM, tokenize

# Each of the first eight has a paraphrase next to it.
SENTENCES = [
    "A man is playing a guitar on the street.",
    "Someone performs music outdoors.",
    "The central bank raised interest rates again.",
    "Borrowing costs went up after the monetary policy meeting.",
    "How do I reset my password?",
    "I forgot my login and cannot get into my account.",
    "Photosynthesis turns sunlight into chemical energy.",
    "Plants make their food from light.",
    "Yes.",
    "The train to Lisbon leaves at 7:45 from platform 12, unless the drivers are still on strike by then.",
    "Whisk three eggs with sugar until pale, then fold in the flour and bake for twenty minutes.",
    "Segmentation fault (core dumped) while freeing a pointer twice",
    "She had never seen the sea, and stood a long while at the edge of it without a word.",
    "Der Zug hat heute leider Verspätung.",
]

embed = jax.jit(lambda model, ids, mask: model(ids, mask))


@pytest.fixture(scope="module")
def model():
    return MiniLM()


@pytest.fixture(scope="module")
def float32_embeddings(model):
    with jax.default_matmul_precision("highest"):
        return np.asarray(embed(model, *tokenize(SENTENCES)))


@pytest.mark.slow
def test_the_float32_model_is_the_published_one(float32_embeddings):
    # From the model's ONNX export, Xenova/all-MiniLM-L6-v2, under ONNX Runtime.
    np.testing.assert_allclose(
        float32_embeddings[[0, 9], :3],
        [[0.077218, -0.037737, 0.039966], [0.059476, 0.070674, -0.032303]],
        atol=1e-5,
    )
    similarity = float32_embeddings[:8] @ float32_embeddings[:8].T - np.eye(8)
    assert similarity.argmax(1).tolist() == [1, 0, 3, 2, 5, 4, 7, 6]


@pytest.mark.parametrize(
    ("format", "sentences"),
    [
        ("dynamic8", 8),
        ("int8", 8),
        ("dynamic8", 14),
        # Each has a kernel or a path of its own on a GPU, but adds little on a CPU.
        pytest.param("uint8", 8, marks=pytest.mark.gpu),
        pytest.param("int8", 14, marks=pytest.mark.gpu),
        pytest.param("uint8", 14, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.slow
def test_embeddings_survive_8_bits(model, float32_embeddings, format, sentences):
    quantized = quantize_model(nnx.clone(model), format, dtype=jnp.float16)
    assert sum(isinstance(x, QuantizedLinear) for _, x in nnx.iter_modules(quantized)) == 6
    ids, mask = tokenize(SENTENCES[:sentences])
    assert ids.size == {8: 112, 14: 350}[sentences]
    lowered = embed.lower(quantized, ids, mask)
    if jax.default_backend() == "gpu" and ids.size <= 256:
        assert "custom_call @jax_fmha_quantized_product" in lowered.as_text()
    embeddings = np.asarray(lowered.compile()(quantized, ids, mask))
    smallest = np.sum(embeddings * float32_embeddings[:sentences], axis=-1).min()
    print(f"{format}, {ids.size} tokens, {jax.default_backend()}: smallest cosine {smallest:.6f}")
    assert smallest > 0.995
