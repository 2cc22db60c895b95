"""The example transformer, for a few tiny steps."""

import re
from pydoc_data.topics import topics

import jax
import numpy as np
import pytest
from flax import nnx

from examples import train_transformer
from examples.text import Batch, Text, load_text, random_batches
from examples.trainer import Recipe, Trainer, mean_loss
from examples.transformer import ATTENTION_FNS, ModelConfig, Transformer, positions_in_documents

ON_GPU = jax.default_backend() == "gpu"
MODEL = ModelConfig(layers=1, heads=1, head_dim=64, dtype="bfloat16" if ON_GPU else "float32")
TINY = Recipe(MODEL, batch=4, context=32, steps=30, learning_rate=5e-3)


def losses_with(attention):
    trainer = Trainer(TINY, attention, seed=0)
    text = load_text(None, TINY.context)
    short_documents = text._replace(ends=np.arange(0, len(text.data), 20))
    batches = random_batches(short_documents, TINY.batch, TINY.context, seed=0)
    return np.array([float(trainer.step(next(batches))) for _ in range(TINY.steps)])


def test_loss_falls_and_follows_jax_attention():
    ours, theirs = losses_with("ours"), losses_with("xla")
    assert ours[-5:].mean() < ours[0] - 2
    np.testing.assert_allclose(ours, theirs, atol=0.05 if ON_GPU else 1e-3)


def test_command_trains_on_a_file_that_is_not_utf8(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(train_transformer, "CPU_RECIPE", TINY)
    monkeypatch.setattr(train_transformer, "GPU_RECIPE", TINY)
    path = tmp_path / "text"
    path.write_bytes(b"abc\xff\x1b " * 20)
    train_transformer.main(["--text", str(path), "--steps", "25", "--separator", "(abc.. ){4}"])
    printed = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < losses[0] / 4
    assert "documents: 5," in printed
    assert "tokens/s" in printed
    assert printed.partition("A sample:\n")[2].startswith("abc")
    assert "\x1b" not in printed


def test_packed_loss_is_that_of_the_documents_alone():
    model = Transformer(MODEL, ATTENTION_FNS["ours"], nnx.Rngs(0))
    loss = jax.jit(mean_loss)
    documents = np.random.default_rng(0).integers(256, size=(3, 6), dtype=np.uint8)
    packed = Batch(documents.reshape(1, 18), np.int32([4, 2, 7]).repeat(6)[None])
    alone = loss(model, Batch(documents, None))
    np.testing.assert_allclose(loss(model, packed), alone, atol=0.01 if ON_GPU else 1e-5)
    assert loss(model, packed._replace(segment_ids=np.arange(18, dtype=np.int32)[None])) == 0


def test_positions_restart_in_each_document():
    ids = np.int32([[3, 3, 3, 4, 5, 5], [1, 1, 1, 1, 1, 1]])
    assert jax.jit(positions_in_documents)(ids).tolist() == [[0, 1, 2, 0, 0, 1], [0, 1, 2, 3, 4, 5]]


def test_documents_are_topics_or_end_with_the_separator(tmp_path):
    data, ends = load_text(None, context=4)
    assert [part.tobytes().decode() for part in np.split(data, ends[:-1])] == list(topics.values())

    documents = [b"one\n\nstill one\n\n\n\n", b"two\r\n\r\n\r\n", b"three\n\n\n"]
    path = tmp_path / "text"
    path.write_bytes(b"".join(documents))
    data, ends = load_text(path, context=4)
    assert [part.tobytes() for part in np.split(data, ends[:-1])] == documents
    with pytest.raises(ValueError, match="nothing to predict"):
        load_text(path, context=4, separator=re.compile(b"(?s)."))


def test_shortest_text_gives_whole_batches():
    text = Text(np.arange(5, dtype=np.uint8), ends=np.array([2, 5]))
    tokens, segment_ids = next(random_batches(text, batch=2, context=4, seed=0))
    assert tokens.tolist() == [[0, 1, 2, 3, 4]] * 2
    assert segment_ids.tolist() == [[0, 0, 1, 1, 1]] * 2


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "No such file"),
        (b"", "has 0 bytes"),
        (b"x" * 32, "has 32 bytes, but a context of 32 needs at least 33"),
    ],
)
def test_bad_file_is_explained(contents, message, tmp_path, capsys):
    path = tmp_path / "text"
    if contents is not None:
        path.write_bytes(contents)
    with pytest.raises(SystemExit, match="2"):
        train_transformer.main(["--text", str(path), "--context", "32"])
    error = capsys.readouterr().err
    assert message in error
    assert str(path) in error


@pytest.mark.parametrize(
    "arguments", [["--steps", "0"], ["--context", "-1"], ["--seed", "-1"], ["--separator", "("]]
)
def test_bad_value_is_explained(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        train_transformer.main(arguments)
    assert f"but got {arguments[1]}" in capsys.readouterr().err
