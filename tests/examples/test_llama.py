"""The language model and its commands, on tiny checkpoints."""

import codecs
import json
import re
import shutil
import types

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from examples import finetune, generate, perplexity
from examples.llama import adapters, answering, decoding, options, scoring
from examples.llama.checkpoint import Checkpoint
from examples.llama.config import Config
from examples.llama.decoding import Generation
from examples.llama.layers import Quantization
from examples.text import read_prose
from jax_fmha._core.custom_call import equations
from jax_fmha._quantized.formats.named import FORMATS
from jax_fmha._quantized.matmul.primitive import quantized_matmul_p
from jax_fmha.flax import QuantizedLinear
from tests.examples.commands import IN_FLOAT32, refusal
from tests.pretrained import tiny_llama
from tests.pretrained.tiny_llama import BEGIN, CONFIGS, END, TOKENS
from tests.support.paths import ROOT

pytestmark = pytest.mark.usefixtures("float32_matmuls")

with np.load(ROOT / "tests/data/llama_reference.npz") as file:
    RECORDED = dict(file)
SHARD = "model-00001-of-00002.safetensors"
# With these the commands reuse the programs that the other tests compile.
PROMPT, LIMIT = "seven b", 2 * decoding.STEPS_A_DISPATCH - 1  # The last call of the loop overruns the limit.


@pytest.fixture
def folder(tmp_path):
    return tiny_llama.write(tmp_path / "model", "every-option")


@pytest.fixture
def model(folder):
    return Checkpoint(str(folder)).load("float32")


@pytest.fixture
def calls(monkeypatch):
    """Each call of the decoding loop, with the cache that it was given and the one that it returned."""
    steps, recorded = decoding._steps, []

    def spy(structure, weights, token, given, *rest):
        (token, returned), tokens = steps(structure, weights, token, given, *rest)
        recorded.append(types.SimpleNamespace(given=given, returned=returned))
        return (token, returned), tokens

    monkeypatch.setattr(decoding, "_steps", spy)
    return recorded


def tokenizer_in(folder):
    return Checkpoint(str(folder)).tokenizer()


def edit(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


@pytest.mark.slow_except("tied", "every-option", "rope-parameters", "moe")
@pytest.mark.parametrize("name", CONFIGS)
def test_logits_are_those_of_transformers(name, tmp_path):
    model = Checkpoint(str(tiny_llama.write(tmp_path, name))).load("float32")
    np.testing.assert_allclose(model(jnp.asarray(TOKENS)), RECORDED[f"{name}.logits"], atol=2e-5)


def test_cache_gives_the_same_logits_whatever_its_unfilled_part_holds(model):
    cache = model.empty_cache(batch=1, size=12)
    cache = cache._replace(layers=jax.tree.map(lambda x: x * np.nan, cache.layers))
    for start, end in [(0, 8), (8, 9), (9, 10)]:
        logits, cache = model.extend(jnp.asarray(TOKENS[:1, start:end]), cache)
        np.testing.assert_allclose(logits, RECORDED["every-option.logits"][:1, end - 1], atol=2e-5)


def test_generation_is_greedy_and_stops(model):
    prompt = TOKENS[1, :8].tolist()
    answer = list(Generation(model, prompt, LIMIT))
    assert model(jnp.array([prompt + answer] * 2))[0, 7:-1].argmax(-1).tolist() == answer
    assert list(Generation(model, prompt, LIMIT, stop_tokens={answer[1]})) == answer[:1]


def test_steps_share_one_program_which_updates_the_cache_in_place(model, calls, monkeypatch):
    tokens = iter(Generation(model, TOKENS[0, :8].tolist(), LIMIT))
    next(tokens)
    monkeypatch.setattr(type(model), "extend", lambda *_: pytest.fail("the step was traced again"))
    assert (len(list(tokens)), len(calls)) == (LIMIT - 1, 2)
    assert all(x.is_deleted() for call in calls for x in jax.tree.leaves(call.given.layers))


def test_steps_past_the_limit_make_no_nan(model, calls):
    list(Generation(model, TOKENS[0, :8].tolist(), LIMIT))
    cache = calls[-1].returned
    assert cache.length > 8 + LIMIT
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(cache.layers))


@pytest.mark.parametrize("stops", [False, True], ids=["limit", "stop-token"])
def test_rate_counts_the_steps_that_it_times(model, calls, monkeypatch, stops):
    prompt = TOKENS[1, :8].tolist()
    stop_tokens = list(Generation(model, prompt, LIMIT))[1:2] if stops else ()
    # By this clock every call takes two seconds, and ends before it returns, as on a CPU.
    monkeypatch.setattr(decoding, "time", types.SimpleNamespace(perf_counter=lambda: 2.0 * len(calls)))
    generation = Generation(model, prompt, LIMIT, stop_tokens)
    assert len(list(generation)) == (1 if stops else LIMIT)
    assert generation.tokens_a_second == decoding.STEPS_A_DISPATCH / 2


def test_sampling_follows_the_tempered_distribution():
    logits, key = jnp.broadcast_to(jnp.log(jnp.array([1.0, 2.0, 3.0])), (10_000, 3)), jax.random.key(0)
    first, second = (np.asarray(decoding.sample(logits, key, position, 0.5))[:, 0] for position in (1, 2))
    np.testing.assert_allclose(np.bincount(first) / len(first), np.array([1, 4, 9]) / 14, atol=0.02)
    assert (first != second).any()


@pytest.mark.slow
def test_quantized_model_keeps_8_bits_in_its_head(folder, model):
    quantized = Checkpoint(str(folder)).load("float32", Quantization("uint4", 16))
    layers = [x for _, x in nnx.iter_modules(quantized) if isinstance(x, QuantizedLinear)]
    assert [x.kernel.get_value().format for x in layers] == ["uint4"] * 8 + ["int8"]
    assert quantized.nbytes < model.nbytes / 2
    expected = RECORDED["every-option.logits"]
    assert 0.01 < np.linalg.norm(quantized(jnp.asarray(TOKENS)) - expected) / np.linalg.norm(expected) < 0.3


@pytest.mark.slow
def test_experts_are_quantized_and_their_router_is_not(tmp_path):
    model = Checkpoint(str(tiny_llama.write(tmp_path, "moe"))).load("float32", Quantization("int8"))
    block, expected = model.blocks[0], RECORDED["moe.logits"]
    assert type(block.router) is nnx.Linear
    assert (block.gate_up.kernels.format, block.gate_up.kernels.shape) == ("int8", (8, 32, 128))
    errors = np.linalg.norm(model(jnp.asarray(TOKENS)) - expected, axis=-1) / np.linalg.norm(
        expected, axis=-1
    )
    assert 0.001 < np.median(errors) < 0.03  # A near tie may send a token to another expert.


@pytest.mark.slow
def test_precision_reaches_the_blocks_matmuls_and_not_the_head(tmp_path):
    args = generate.make_parser().parse_args(["--precision", "8bit", *IN_FLOAT32])
    model = answering.load_model(
        Checkpoint(str(tiny_llama.write(tmp_path, "moe", num_hidden_layers=1))), args
    )
    program = jax.make_jaxpr(model)(jnp.array(TOKENS))
    options = [x.params["options"] for x in equations(program) if x.primitive is quantized_matmul_p]
    assert [(x.eight_bit, x.layout.outputs == model.config.vocabulary) for x in options] == [
        *[(True, False)] * 4,
        (False, True),
    ]


@pytest.mark.slow
def test_experts_take_one_token_at_a_time(tmp_path):
    model = Checkpoint(str(tiny_llama.write(tmp_path, "moe"))).load("float32")
    cache = model.empty_cache(batch=1, size=3)
    for index in range(3):
        logits, cache = model.extend(jnp.asarray(TOKENS[:1, index : index + 1]), cache)
        np.testing.assert_allclose(logits, RECORDED["moe.logits"][:1, index], atol=2e-5)


def test_every_format_is_offered():
    assert set(options.FORMATS) == {options.AS_STORED, *FORMATS}


def test_perplexity_is_that_of_transformers(model):
    assert scoring.perplexity(model, TOKENS) == pytest.approx(np.exp(RECORDED["every-option.loss"]), 1e-5)


def test_windows_predict_each_token_once():
    assert scoring.cut_into_windows(range(9), 3).tolist() == [[0, 1, 2, 3], [3, 4, 5, 6]]


def test_llama_cpp_windows_are_apart_and_start_with_the_begin_token():
    assert scoring.cut_like_llama_cpp(range(9), 4, []).tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert scoring.cut_like_llama_cpp(range(8), 4, [9]).tolist() == [[9, 1, 2, 3], [9, 5, 6, 7]]


def test_unscored_positions_are_left_out(model):
    logits = jax.nn.log_softmax(RECORDED["every-option.logits"])
    expected = np.exp(-np.take_along_axis(logits[:, 6:-1], TOKENS[:, 7:, None], -1).mean())
    assert scoring.perplexity(model, TOKENS, unscored=6) == pytest.approx(expected, 1e-5)


def test_chat_template_is_applied_as_by_transformers_wherever_it_is_kept(folder):
    settings, template = folder / "tokenizer_config.json", tiny_llama.CHAT_TEMPLATE
    expected = RECORDED["tiny.chat"].tolist()
    assert tokenizer_in(folder).encode_chat("Hi", "Be brief.") == expected
    named = [{"name": "tool_use", "template": ""}, {"name": "default", "template": template}]
    edit(settings, chat_template=named, bos_token={"content": "<s>"})
    assert tokenizer_in(folder).encode_chat("Hi", "Be brief.") == expected
    edit(settings, chat_template=None)
    with pytest.raises(ValueError, match="no chat template"):
        tokenizer_in(folder).encode_chat("Hi")
    (folder / "chat_template.jinja").write_text(template, "utf-8-sig", newline="\r\n")
    assert tokenizer_in(folder).encode_chat("Hi", "Be brief.") == expected


def test_characters_of_several_tokens_stream_whole(folder):
    tokenizer = tokenizer_in(folder)
    tokens = tokenizer.encode("é 東🙂</s>", add_special_tokens=False)
    assert len(tokens) == 11
    for prompt in ([BEGIN], tokenizer.encode("a"), tokenizer.encode("ü")):
        assert list(tokenizer.stream(prompt, tokens)) == ["é", " ", "東", "🙂"]
        assert list(tokenizer.stream(prompt, tokens[:4])) == ["é", " "]


def test_stop_tokens_come_from_every_file(folder):
    edit(folder / "config.json", eos_token_id=3)
    (folder / "generation_config.json").write_text('{"eos_token_id": [4, 5]}')
    assert tokenizer_in(folder).stop_tokens == {END, 3, 4, 5}


def test_files_saved_on_windows_read_the_same(folder):
    config, tokens = Checkpoint(str(folder)).config, tokenizer_in(folder).encode_chat("Hi")
    (folder / "text.txt").write_text("one\ntwo é\n", "utf-8")
    for path in [*folder.glob("*.json"), folder / "text.txt"]:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Checkpoint(str(folder)).config == config
    assert tokenizer_in(folder).encode_chat("Hi") == tokens
    assert read_prose(folder / "text.txt") == "one\ntwo é\n"


def test_hub_gives_the_weights_only_to_a_model_that_can_run(folder, model, tmp_path, monkeypatch):
    def snapshot_download(name, allow_patterns):
        (copy := tmp_path / "hub" / name).mkdir(parents=True, exist_ok=True)
        for path in (path for pattern in allow_patterns for path in folder.glob(pattern)):
            shutil.copy(path, copy)
        return str(copy)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    (folder / "consolidated.safetensors").touch()
    checkpoint = Checkpoint("someone/tiny")
    assert checkpoint.tokenizer().chat_template
    assert not list(tmp_path.glob("hub/*/*/*.safetensors"))
    assert checkpoint.load("float32").nbytes == model.nbytes
    assert len(list(tmp_path.glob("hub/*/*/*.safetensors"))) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "qwen2"}, "model_type .* but got 'qwen2'"),
        ({"architectures": ["LlamaForTokenClassification"]}, "architectures .*LlamaForTokenClassification"),
        ({"hidden_act": "gelu"}, "hidden_act .* but got 'gelu'"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_type .* but got 'linear'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type .* but got 'yarn'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor .* but got None"),
        ({"rope_scaling": 2}, "rope options .* but got 2"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor .* but got 0.5"),
        ({"use_sliding_window": True}, "use_sliding_window .* but got True"),
        ({"num_local_experts": 8}, "num_experts of llama .* but got 8"),
        (CONFIGS["moe"] | {"num_experts": None}, "num_experts .* but got None"),
        (CONFIGS["moe"] | {"num_experts": 2}, "num_experts_per_tok .* 2 experts, but got 3"),
        (CONFIGS["moe"] | {"mlp_only_layers": 1}, "mlp_only_layers .* but got 1"),
        ({"hidden_size": "32"}, "hidden_size .* but got '32'"),
        ({"mlp_bias": "false"}, "mlp_bias .* but got 'false'"),
        ({"num_key_value_heads": 3}, "num_key_value_heads .* but got 3"),
        ({"head_dim": 7}, "head_dim .* but got 7"),
    ],
)
def test_unsupported_config_is_named(changes, message):
    with pytest.raises(ValueError, match=f"config.json: .*{message}"):
        Config.from_json(CONFIGS["tied"] | changes, "config.json")


def as_integers(path):
    save_file({name: x.astype(np.int8) for name, x in load_file(path).items()}, path)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("config.json", lambda path: path.unlink(), "No such file.*config.json"),
        ("config.json", lambda path: path.write_text("{"), "config.json is not JSON"),
        ("config.json", lambda path: path.write_text("[]"), "must hold a JSON object"),
        (
            "config.json",
            lambda path: edit(path, hidden_size=64),
            r"embed_tokens.* \[258, 64\] .* \[258, 32\]",
        ),
        ("config.json", lambda path: edit(path, num_hidden_layers=3), "no tensor model.layers.2.input"),
        ("config.json", lambda path: edit(path, vocab_size=200), "gives token 257, .* only 200"),
        ("tokenizer.json", lambda path: path.unlink(), "cannot read .*tokenizer.json"),
        (SHARD, lambda path: path.unlink(), f"{SHARD}: this shard is missing"),
        (SHARD, lambda path: path.write_bytes(path.read_bytes()[:-1]), f"{SHARD}: .* the file is cut"),
        (SHARD, as_integers, "but is int8"),
    ],
)
def test_damaged_checkpoint_is_explained(file, damage, message, folder, capsys):
    damage(folder / file)
    printed = refusal(
        generate, capsys, "Hi", "--model", folder, "--format", "none", "--tokens", 1, *IN_FLOAT32
    )
    assert re.search(message, printed)


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        (generate, ["--model", "./no/such/folder"], "./no/such/folder is no folder"),
        (generate, ["--model", "model/config.json"], "model/config.json is another file"),
        (generate, ["abc", "--raw", "--tokens", "125"], "holds 128 tokens, but 129 are"),
        (generate, [""], "template failed: a message is empty"),
        (generate, ["\udcff"], "can't encode"),
        (generate, ["--temperature", "nan"], "but got nan"),
        (generate, ["--tokens", "1", "--block-size", "8"], "block_size must be"),
        (generate, ["--tokens", "1", "--adapters", f"model/{SHARD}"], "must hold adapters"),
        (perplexity, ["--text", "cp1252"], "cp1252 must be saved as UTF-8"),
        (perplexity, ["--text", "short", "--context", "6"], "has 6 tokens, but a context of 6 needs 7"),
        (perplexity, ["--text", "short", "--context", "7", "--like-llama-cpp"], "text's 6 tokens, but is 7"),
        (perplexity, ["--context", "129"], "holds 128 tokens"),
        (finetune, ["--text", "short", "--context", "4"], "must fill two contexts"),
        (finetune, ["--out", "missing/file"], "--out must name a file"),
    ],
)
def test_bad_argument_is_explained(command, arguments, message, folder, monkeypatch, capsys):
    monkeypatch.chdir(folder.parent)
    (folder.parent / "cp1252").write_text("café", "cp1252")
    (folder.parent / "short").write_text("short")
    assert message in refusal(command, capsys, "--model", folder, *IN_FLOAT32, *arguments)


def test_generate_prints_the_text_alone_on_stdout(folder, model, capsys):
    tokenizer = tokenizer_in(folder)
    prompt = tokenizer.encode(PROMPT)
    expected = "".join(tokenizer.stream(prompt, Generation(model, prompt, LIMIT)))
    edit(folder / "tokenizer_config.json", chat_template="{{ bos_token }}seven {{ messages[0].content }}")
    for arguments in ([PROMPT, "--raw"], ["b"]):
        generate.main([*arguments, "--model", str(folder), "--format=none", f"--tokens={LIMIT}", *IN_FLOAT32])
        out, err = capsys.readouterr()
        assert out == expected + "\n" != "\n"
        assert re.search(r"weights: 0.2 MB, unquantized.*8 tokens.*\d tokens/s", err, re.DOTALL)


@pytest.mark.slow
def test_perplexity_compares_formats_with_the_unquantized_model(folder, capsys):
    perplexity.main(["--model", str(folder), "--formats", "int8", "int4", "--context", "32", *IN_FLOAT32])
    plain, eight, four = (line.split() for line in capsys.readouterr().out.splitlines()[-3:])
    assert (plain[0], eight[0], four[0]) == ("none", "int8", "int4")
    assert float(eight[2]) == pytest.approx(float(plain[2]), rel=0.01)
    assert float(four[3].rstrip("%")) == pytest.approx(100 * (float(four[2]) / float(plain[2]) - 1), abs=0.01)


@pytest.mark.slow
def test_finetuned_adapters_teach_generate_the_text(folder, tmp_path, capsys):
    text, out = tmp_path / "text", tmp_path / "adapters"
    text.write_text("abcdefg" * 100)
    arguments = ["--model", str(folder), "--context=16", "--steps=60", "--learning-rate=0.01"]
    finetune.main([*arguments, "--text", str(text), "--out", str(out)])
    before, after = map(float, re.findall(r"end of the text: (\S+)", capsys.readouterr().out))
    assert after < before / 20
    assert adapters.quantization_of(out) == Quantization("nf4", "auto", 8)
    # Users' files have these names.
    assert {name.split(".")[2] for name in load_file(out)} == {"qkv", "mix", "gate_up", "down"}

    generate.main(["abc", "--raw", "--tokens=8", "--model", str(folder), "--adapters", str(out)])
    assert capsys.readouterr().out == "defgabcd\n"
    other = tiny_llama.write(tmp_path / "other", "tied")
    assert "for another model" in refusal(generate, capsys, "--model", other, "--adapters", out, "--tokens=1")
