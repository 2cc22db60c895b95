"""The example transformer, for a few tiny steps."""

import re

import jax
import numpy as np
import pytest

from examples import train_transformer
from examples.text import load_text, random_batches
from examples.trainer import Recipe, Trainer
from examples.transformer import ModelConfig

ON_GPU = jax.default_backend() == "gpu"
MODEL = ModelConfig(layers=1, heads=1, head_dim=64, dtype="bfloat16" if ON_GPU else "float32")
TINY = Recipe(MODEL, batch=4, context=32, steps=30, learning_rate=5e-3)


def losses_with(attention):
    trainer = Trainer(TINY, attention, seed=0)
    batches = random_batches(load_text(None, TINY.context), TINY.batch, TINY.context, seed=0)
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
    train_transformer.main(["--text", str(path), "--steps", "25"])
    printed = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < losses[0] / 4
    assert "tokens/s" in printed
    assert printed.partition("A sample:\n")[2].startswith("abc")
    assert "\x1b" not in printed


def test_shortest_text_gives_whole_batches():
    text = np.arange(5, dtype=np.uint8)
    np.testing.assert_array_equal(next(random_batches(text, batch=2, context=4, seed=0)), [text, text])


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


@pytest.mark.parametrize("arguments", [["--steps", "0"], ["--context", "-1"], ["--seed", "-1"]])
def test_bad_number_is_explained(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        train_transformer.main(arguments)
    assert f"but got {arguments[1]}" in capsys.readouterr().err
