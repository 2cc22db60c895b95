"""The server's command and steps, on tiny checkpoints."""

import json
import re
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples import serve
from examples.llama.checkpoint import Checkpoint
from examples.llama.decoding import Generation
from examples.serving import engine, meter
from examples.serving.pages import Pages
from examples.serving.scheduler import Request, Scheduler
from tests.examples.commands import IN_FLOAT32, refusal
from tests.examples.serving import paged_logits
from tests.examples.test_llama_quantized import write_gguf, write_gptq
from tests.pretrained import tiny_llama

pytestmark = pytest.mark.usefixtures("float32_matmuls")

# A token is a byte. Few lengths, because running each alone compiles a program for each.
PROMPTS = [
    "a long start, then this",
    "seven b",
    "a long start, then that",
    "é 東!",
    "a long start, then this",
]
LIMIT = 7
SIZES = ["--raw", f"--tokens={LIMIT}", "--slots=3", "--step-tokens=10", "--page-size=4", "--cache-tokens=56"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_llama.write(tmp_path_factory.mktemp("model"), "every-option")


@pytest.fixture
def prompts(tmp_path):
    (path := tmp_path / "prompts.txt").write_text("\n".join(PROMPTS), "utf-8")
    return path


def run(prompts, model, *arguments):
    serve.main([str(prompts), "--model", str(model), "--format=none", *IN_FLOAT32, *SIZES, *arguments])


def printed_answers(out):
    return [json.loads(line) for line in out.split("\n")[:-1]]


def answers_alone(path, temperature=0.0, seed=0):
    checkpoint = Checkpoint(str(path))
    model, tokenizer, answers = checkpoint.load("float32"), checkpoint.tokenizer(), []
    for index, text in enumerate(PROMPTS):
        prompt = tokenizer.encode(text)
        tokens = Generation(model, prompt, LIMIT, tokenizer.stop_tokens, temperature, seed + index)
        answers.append({"prompt": text, "answer": "".join(tokenizer.stream(prompt, tokens))})
    assert any(x["answer"] for x in answers)
    return answers


def test_answers_are_those_of_each_prompt_alone(prompts, folder, capsys):
    run(prompts, folder)
    out, err = capsys.readouterr()
    assert printed_answers(out) == answers_alone(folder)
    assert re.search(r"5 done.* 0% of the cache.*88 tokens, of which 40 came.*\d tokens/s", err, re.DOTALL)


@pytest.mark.slow
def test_sampled_answers_are_those_of_consecutive_seeds(prompts, folder, capsys):
    run(prompts, folder, "--temperature=1", "--seed=5")
    assert printed_answers(capsys.readouterr().out) == answers_alone(folder, 1.0, 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "name"), [(write_gguf, "moe"), (write_gptq, "every-option")], ids=["gguf-moe", "gptq"]
)
@pytest.mark.exhaustive_for("gguf")
def test_quantized_checkpoints_are_served(write, name, prompts, tmp_path, capsys):
    path, twin = write(tmp_path, name)
    run(prompts, path, f"--tokenizer={twin}")
    assert printed_answers(capsys.readouterr().out) == answers_alone(twin)


def test_no_step_compiles_or_copies_the_cache(prompts, folder, monkeypatch):
    step, given = engine._step, []

    def spy(structure, weights, cache, batch, temperature):
        given.extend(jax.tree.leaves(cache))
        with jax.no_tracing(bool(batch.lengths.any())):
            return step(structure, weights, cache, batch, temperature)

    step.clear_cache()
    monkeypatch.setattr(engine, "_step", spy)
    run(prompts, folder)
    assert all(x.is_deleted() for x in given)


def test_requests_that_cannot_fit_are_named_and_the_others_finish(prompts, folder, capsys):
    run(prompts, folder)
    expected = capsys.readouterr().out
    prompts.write_text("\n".join(["x" * 121, *PROMPTS[:2], "", "y" * 49, *PROMPTS[2:]]), "utf-8")
    with pytest.raises(SystemExit, match="1"):
        run(prompts, folder)
    out, err = capsys.readouterr()
    assert out == expected
    assert re.search(r"refused line 1, 'x{40}\.\.\.': .*context holds 128 tokens, but 129 .*; shorten", err)
    assert re.search(r"refused line 5, 'y{40}\.\.\.': the cache holds 56 .*; raise --cache-tokens", err)
    assert "refused: 2 of 7 prompts" in err


def test_answers_survive_an_ascii_locale(prompts, folder, capsys):
    sys.stdout.reconfigure(encoding="ascii")
    run(prompts, folder)
    assert [x["prompt"] for x in printed_answers(capsys.readouterr().out)] == PROMPTS


def test_default_cache_holds_the_longest_requests_that_can_run(folder):
    args, config = serve.make_parser().parse_args(["--slots=2"]), Checkpoint(str(folder)).config
    assert serve.count_pages([Request([1] * n, 8) for n in (8, 120, 121, 9)], config, args) == 8 + 2


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=["lf", "crlf", "cr"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_prompts_read_the_same_however_they_are_saved(encoding, newline, prompts):
    prompts.write_text("\n" + " \n\t\n".join(PROMPTS) + "\n\n", encoding, newline=newline)
    assert serve.read_prompts(prompts) == dict(zip(range(2, 11, 2), PROMPTS, strict=True))


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        (b" \r\n\r\n", [], "has no prompts; write one on each line"),
        (b"caf\xe9", [], "must be saved as UTF-8 or UTF-16"),
        (b"Hi", ["--fp8-cache"], "give --dtype bfloat16"),
        (b"Hi", ["--tokens=128"], "every prompt in"),
        (b"Hi", ["--page-size=0"], "must be 1 or more"),
    ],
)
def test_bad_input_is_explained(data, arguments, message, prompts, folder, capsys):
    prompts.write_bytes(data)
    assert message in refusal(serve, capsys, prompts, "--model", folder, *IN_FLOAT32, *arguments)


def test_cache_too_large_for_the_device_is_explained(prompts, folder, monkeypatch, capsys):
    def fail(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 1 bytes.")

    monkeypatch.setattr(engine, "empty_cache", fail)
    printed = refusal(serve, capsys, prompts, "--model", folder, "--format=none", *SIZES)
    assert "no room for a cache of 56 tokens and steps of 10; lower --cache-tokens" in printed


def test_times_count_from_the_first_step_and_include_the_wait(monkeypatch, capsys):
    scheduler, steps = Scheduler(Pages(9, 4), slots=1, rows=4), []
    for length in (5, 1, 1):
        scheduler.add(Request([1] * length, 2))
    monkeypatch.setattr(meter, "time", types.SimpleNamespace(perf_counter=lambda: 100.0 + len(steps)))
    list(serve.serve(types.SimpleNamespace(step=lambda batch: steps.append(batch) or [1]), scheduler))
    err = capsys.readouterr().err
    assert "2.0 s: 0 done, 1 running, 2 waiting, 1 tokens, 22% of the cache" in err
    assert "6 tokens, 0.9 tokens/s" in err
    assert "least 2.000 s, median 4.000 s, most 6.000 s" in err


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.slow_except("float8_e4m3fn", "gpu")
@pytest.mark.parametrize(("cache", "bound"), [("bfloat16", 0.03), ("float8_e4m3fn", 0.1)])
def test_16_bit_logits_are_near_those_without_a_cache(cache, bound, device, tmp_path):
    """FP8 rounds by up to 1/16, and a wrong key or position gives an error of about 1."""
    texts = np.random.default_rng(0).integers(256, size=(3, 40))
    with jax.default_device(jax.devices(device)[0]):
        checkpoint = Checkpoint(str(tiny_llama.write(tmp_path, "every-option", head_dim=64)))
        expected = np.concatenate(checkpoint.load("float32")(jnp.asarray(texts)))
        found = np.concatenate(list(paged_logits(checkpoint.load("bfloat16"), texts, cache, rows=24)))
    errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    print(f"largest error {errors.max():.3f}")
    assert errors.max() < bound


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_quantized_weights_and_an_fp8_cache_answer_every_prompt(device, prompts, tmp_path, capsys):
    folder = tiny_llama.write(tmp_path / "model", "every-option", head_dim=64)
    with jax.default_device(jax.devices(device)[0]):
        run(prompts, folder, "--format=int8", "--dtype=bfloat16", "--fp8-cache")
    out, err = capsys.readouterr()
    assert [x["prompt"] for x in printed_answers(out)] == PROMPTS
    assert "56 tokens in float8_e4m3fn" in err
